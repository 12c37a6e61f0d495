"""Guard files. docs/formats.md describes the layout."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meetsafe.classifier import Classifier
from meetsafe.classifier.identity import fingerprint
from meetsafe.classifier.setup import checked
from meetsafe.data.geometry import Geometry
from meetsafe.detectors.base import Detector
from meetsafe.guard.calibration import Calibration
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike, resolve_model, runs_no_code
from meetsafe.storage import PathLike, read_file, restore_buffers, write_file

KIND, VERSION = "guard", 1
CALIBRATION_TENSORS = ("scores", "held_out", "learned")
# Of the largest logit: wide enough for half precision on other hardware.
PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Contents:
    classifier: Classifier
    detector: Detector
    name: str
    calibration: Calibration
    fingerprint: str


def write_guard(path: PathLike, contents: Contents) -> None:
    classifier, model = contents.classifier, contents.classifier.model
    header = {
        "name": contents.name,
        "detector": contents.detector.describe(),
        "alarm_rate": contents.calibration.rate,
        "seed": classifier.seed,
        "geometry": asdict(classifier.geometry),
        "model": {
            "name": model.name,
            "fingerprint": contents.fingerprint,
            "mean": model.mean,
            "std": model.std,
            "class_names": model.class_names,
        },
    }
    tensors = contents.detector.state_dict(prefix="detector.")
    tensors |= {f"calibration.{n}": getattr(contents.calibration, n) for n in CALIBRATION_TENSORS}
    with torch.no_grad():
        tensors["probe_logits"] = classifier(classifier.probe())
    write_file(path, KIND, VERSION, header, tensors)


def read_guard(
    path: PathLike,
    model: ModelLike | None,
    weights: PathLike | None,
    device: str | torch.device | None,
    batch_size: int | None,
) -> Contents:
    header, tensors = read_file(path, KIND, VERSION)
    try:
        detector = Detector.rebuild(header["detector"])
        restore_buffers(detector, tensors, "detector")
        parts = (tensors[f"calibration.{name}"] for name in CALIBRATION_TENSORS)
        calibration = Calibration(header["alarm_rate"], *parts)
        geometry, stored = Geometry(**header["geometry"]), header["model"]
        name, seed, probe_logits = header["name"], header["seed"], tensors["probe_logits"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: this release cannot use the guard: {error}") from error
    loaded = _same_model(path, stored, model, weights, device)
    classifier = checked(loaded, geometry, seed, batch_size)
    if not _answers_alike(classifier, probe_logits):
        raise ValueError(
            f"{path}: fitted on another model: this one has the same weights but gives other "
            "answers, so its code differs; fit a new guard"
        )
    detector.to(classifier.device)
    return Contents(classifier, detector, name, calibration, stored["fingerprint"])


def _same_model(
    path: PathLike,
    stored: dict[str, Any],
    model: ModelLike | None,
    weights: PathLike | None,
    device: str | torch.device | None,
) -> Model:
    """The model with the guard's preprocessing, if it has the weights the guard knows."""
    # The stored name is checked here too, or an edited file could name Python code.
    if model is None and not runs_no_code(str(stored["name"])):
        reason = f"{stored['name']} is gone" if stored["name"] else "a guard file never runs code"
        raise ValueError(
            f"{path}: {reason}, so give its model again (--model, and --weights if you used it)"
        )
    loaded = resolve_model(stored["name"] if model is None else model, weights, device)
    if (found := fingerprint(loaded.module)) != stored["fingerprint"]:
        raise ValueError(
            f"{path}: fitted on another model: its weights' fingerprint is "
            f"{stored['fingerprint'][:12]}, and this model's is {found[:12]}; give the same "
            "weights in the same precision, or fit a new guard"
        )
    remembered = {key: stored[key] for key in ("mean", "std", "class_names")}
    return replace(loaded, name=loaded.name or stored["name"], **remembered)


def _answers_alike(classifier: Classifier, expected: Tensor) -> bool:
    with torch.no_grad():
        found = classifier(classifier.probe()).cpu()
    if found.shape != expected.shape:
        return False
    # Another device draws other random numbers.
    tolerance = PROBE_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return classifier.is_random or torch.allclose(found, expected, 0, tolerance, equal_nan=True)
