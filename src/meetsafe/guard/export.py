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
from torch import Tensor

from meetsafe.guard.core import Guard
from meetsafe.guard.graph import OUTPUTS, Graph
from meetsafe.ops.squeezers import reduce_bits
from meetsafe.support.feedback import first_line
from meetsafe.support.storage import write_atomically

INPUT = "images"
# Of the larger of 1 and the score's own size.
TOLERANCE = 5e-3
TRIAL_IMAGES = 8


def write_onnx(guard: Guard, path: Path, batches: Iterable[Tensor]) -> None:
    """The graph must agree with the guard on made-up images, and on these batches."""
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"{path}: the name must end in .onnx")
    if reason := _obstacle(guard):
        raise ValueError(f"the detector {guard.name!r} cannot be exported: {reason}")
    trial = _trial_images(guard)
    # This refuses a model that has changed, and surveys its layers, which a graph must not do.
    guard.judge(trial[:1])
    try:
        content = _serialised(guard, trial[:3])
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # The exporter and the runtime have many kinds.
        raise ValueError(
            f"the detector {guard.name!r} cannot be exported with this model: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
    for images in chain([trial, trial[:1]], batches):
        if difference := _difference(guard, session, images):
            raise ValueError(f"the detector {guard.name!r} cannot be exported: {difference}")
    write_atomically(path, content)


def _obstacle(guard: Guard) -> str | None:
    sentinel, members = guard.detector.sentinel, guard.classifier.members
    if sentinel is not None and sentinel.smoothing:
        return "its sentinel is smoothed, and ONNX cannot derive noise from an image"
    if guard.keyed or any(member.is_random for member in members):
        return "it draws random numbers"
    if any(member.mixes_images for member in members):
        return "the model's answer for an image depends on the rest of its batch"
    return None


def _trial_images(guard: Guard) -> Tensor:
    """Smooth images, with ever more noise."""
    probe, generator = guard.classifier.probe().cpu(), torch.Generator().manual_seed(0)
    smooth = probe[torch.arange(TRIAL_IMAGES) % len(probe)]
    noise = torch.rand(smooth.shape, generator=generator)
    return reduce_bits(smooth.lerp(noise, torch.linspace(0.01, 0.3, len(noise)).view(-1, 1, 1, 1)))


def _serialised(guard: Guard, example: Tensor) -> bytes:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    # The exporter remarks on much that is no concern of the user's; the result is checked.
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Graph(guard),
                (example.to(guard.classifier.device),),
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
        detector=guard.name,
        alarm_rate=str(guard.alarm_rate),
        threshold=str(guard.threshold),
        class_names=json.dumps(guard.classifier.classes.names),
    )
    content: bytes = program.model_proto.SerializeToString()
    return content


def _difference(guard: Guard, session: onnxruntime.InferenceSession, images: Tensor) -> str | None:
    try:
        outputs = session.run(None, {INPUT: images.cpu().contiguous().numpy()})
    except Exception as error:
        return f"ONNX Runtime fails on a batch of {len(images)}: {first_line(error)}"
    label, flagged, _, score = map(torch.from_numpy, outputs)
    own = guard.judge_on(images, guard.classifier)
    slack, gaps = TOLERANCE * own.score.abs().clamp(min=1), (score - own.score).abs()
    if not torch.equal(score.isnan(), own.score.isnan()) or (gaps > slack).any():
        return f"its scores differ in ONNX Runtime, by up to {gaps.max():.3g}"
    behind = own.logits.amax(1) - own.logits.gather(1, label[:, None])[:, 0]
    if (behind > TOLERANCE * own.logits.abs().amax(1)).any():
        return "its labels differ in ONNX Runtime"
    if ((flagged != own.flagged) & ((own.score - guard.threshold).abs() > slack)).any():
        return "its flags differ in ONNX Runtime"
    return None
