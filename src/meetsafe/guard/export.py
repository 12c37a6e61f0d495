"""Exporting a guard, and checking the result before it is written."""

import json
import logging
import warnings
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from meetsafe.data.arrays import RANGE_SLACK
from meetsafe.guard.judge import Judge
from meetsafe.guard.scorer import Scorer, Scores
from meetsafe.models.onnx.embedding import with_graphs
from meetsafe.ops.squeezers import reduce_bits
from meetsafe.support.feedback import first_line
from meetsafe.support.storage import check_replaceable, write_output

KIND = "ONNX export"
INPUT, OUTPUTS = "images", ("label", "flagged", "p_value", "score")
# Scores may differ by this share of their size, or by this much if they are smaller than 1.
TOLERANCE = 5e-3
TRIAL_IMAGES = 8


class Graph(nn.Module):
    """The scorer with its networks as submodules, so that the exporter finds their weights."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.networks = nn.ModuleList(each.module for each in scorer.classifiers)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # A graph cannot raise an error, so an image that is out of range is flagged instead.
        in_range = ((images - 0.5).abs() <= 0.5 + RANGE_SLACK).flatten(1).all(1)
        return self.scorer.forward(images, valid=in_range)[: len(OUTPUTS)]


def write_onnx(judge: Judge, path: Path, batches: Iterable[Tensor]) -> None:
    """Write the guard as ONNX, if the graph agrees with it on synthetic images and `batches`."""
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"{path}: the name must end in .onnx")
    check_replaceable(path, KIND)
    if reason := _why_not_exportable(scorer := judge.scorer):
        raise ValueError(f"the detector {judge.name!r} cannot be exported: {reason}")
    trial = _trial_images(scorer)
    judge.check_weights()
    try:
        content = _serialised(judge, trial[:3])
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # The exporter and the runtime have many kinds.
        raise ValueError(
            f"the detector {judge.name!r} cannot be exported with this model: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
    for images in chain([trial, trial[:1]], batches):
        if difference := _difference(scorer, session, images):
            raise ValueError(f"the detector {judge.name!r} cannot be exported: {difference}")
    write_output(path, KIND, content)


def _why_not_exportable(scorer: Scorer) -> str | None:
    networks = [each.description for each in scorer.classifiers]
    if any(sentinel.smoothing for sentinel in scorer.robust_sentinels):
        return "its sentinel is smoothed, and ONNX cannot derive noise from an image"
    if scorer.detector.keyed or any(each.is_random for each in networks):
        return "it draws random numbers"
    if any(isinstance(each, torch.jit.ScriptModule) for each in Graph(scorer).modules()):
        return "its model is TorchScript; export that model to ONNX, and fit a guard to the result"
    if any(each.batch_dependent for each in networks):
        return "the model's answer for an image depends on the rest of its batch"
    return None


def _trial_images(scorer: Scorer) -> Tensor:
    """Return smooth synthetic images with increasing amounts of noise."""
    probe, generator = scorer.classifier.probe().cpu(), torch.Generator().manual_seed(0)
    smooth = probe[torch.arange(TRIAL_IMAGES) % len(probe)]
    noise = torch.rand(smooth.shape, generator=generator)
    return reduce_bits(smooth.lerp(noise, torch.linspace(0.01, 0.3, len(noise)).view(-1, 1, 1, 1)))


def _serialised(judge: Judge, example: Tensor) -> bytes:
    scorer, logger = judge.scorer, logging.getLogger("torch.onnx")
    level = logger.level
    # The exporter's warnings are hidden, because the result is checked afterwards.
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Graph(scorer),
                (example.to(scorer.classifier.device),),
                input_names=[INPUT],
                output_names=list(OUTPUTS),
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    # Each node would carry a stack trace, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(
        detector=judge.name,
        alarm_rate=str(scorer.calibration.rate),
        threshold=str(scorer.calibration.threshold),
        class_names=json.dumps(scorer.classifier.classes.names),
        harmless=json.dumps(scorer.harmless),
    )
    content: bytes = with_graphs(program.model_proto, Graph(scorer).modules()).SerializeToString()
    return content


def _difference(
    scorer: Scorer, session: onnxruntime.InferenceSession, images: Tensor
) -> str | None:
    try:
        outputs = session.run(None, {INPUT: images.cpu().contiguous().numpy()})
    except Exception as error:
        return f"ONNX Runtime fails on a batch of {len(images)}: {first_line(error)}"
    label, flagged, _, score = map(torch.from_numpy, outputs)
    own = Scores(*(part.cpu() for part in scorer(images)))
    slack, gaps = TOLERANCE * own.score.abs().clamp(min=1), (score - own.score).abs()
    if not torch.equal(score.isnan(), own.score.isnan()) or (gaps > slack).any():
        return f"its scores differ in ONNX Runtime, by up to {gaps.max():.3g}"
    behind = own.logits.amax(1) - own.logits.gather(1, label[:, None])[:, 0]
    if (behind > TOLERANCE * own.logits.abs().amax(1)).any():
        return "its labels differ in ONNX Runtime"
    is_clear = (own.score - scorer.calibration.threshold).abs() > slack
    if ((flagged != own.flagged) & is_clear).any():
        return "its flags differ in ONNX Runtime"
    return None
