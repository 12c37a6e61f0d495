"""Guard files. docs/formats.md describes the layout."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meetsafe.data.geometry import Geometry
from meetsafe.detection.base import Detector
from meetsafe.detection.registry import DETECTORS
from meetsafe.guard.calibration import Calibration
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.classifier.setup import checked
from meetsafe.models.names import ModelLike, resolve_model, runs_no_code
from meetsafe.support.storage import PathLike, read_file, restore_buffers, write_file

KIND, VERSION = "guard", 2
CALIBRATION_TENSORS = ("scores", "held_out", "learned")
# Each network's key in the header, the name of its probe's logits, and its option for weights.
ROLES = {
    "model": ("probe_logits", "--weights"),
    "sentinel": ("sentinel_probe_logits", "--sentinel-weights"),
}
# Of the largest logit: wide enough for half precision on other hardware.
PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Contents:
    """`fingerprints` has one for each of the classifier's members."""

    classifier: Classifier
    detector: Detector
    name: str
    calibration: Calibration
    fingerprints: list[str]
    low_precision: bool = True


@dataclass(frozen=True)
class Given:
    """A network as the user gives it again. With none, the file's name for it must do."""

    model: ModelLike | None = None
    weights: PathLike | None = None
    device: str | torch.device | None = None
    batch_size: int | None = None


def write_guard(path: PathLike, contents: Contents) -> None:
    classifier = contents.classifier
    header = {
        "name": contents.name,
        "detector": contents.detector.describe(),
        "alarm_rate": contents.calibration.rate,
        "seed": classifier.seed,
        "geometry": asdict(classifier.geometry),
        "low_precision": contents.low_precision,
    }
    tensors = contents.detector.state_dict(prefix="detector.")
    tensors |= {f"calibration.{n}": getattr(contents.calibration, n) for n in CALIBRATION_TENSORS}
    for role, member, digest in zip(ROLES, classifier.members, contents.fingerprints, strict=False):
        remembered = ("name", "mean", "std", "class_names", "takes")
        header[role] = {"fingerprint": digest} | {k: getattr(member.model, k) for k in remembered}
        with torch.no_grad():
            tensors[ROLES[role][0]] = member(member.probe())
    write_file(path, KIND, VERSION, header, tensors)


def read_guard(path: PathLike, model: Given, sentinel: Given | None = None) -> Contents:
    header, tensors = read_file(path, KIND, VERSION)
    # A signal or head can be rebuilt only once its module has been imported.
    DETECTORS.import_all()
    try:
        detector = Detector.rebuild(header["detector"])
        restore_buffers(detector, tensors, "detector")
        parts = (tensors[f"calibration.{name}"] for name in CALIBRATION_TENSORS)
        calibration = Calibration(header["alarm_rate"], *parts)
        geometry, name, seed = Geometry(**header["geometry"]), header["name"], header["seed"]
        roles = ["model", "sentinel"] if detector.sentinel else ["model"]
        stored = {role: _Bound(role, header[role], tensors[ROLES[role][0]]) for role in roles}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: this release cannot use the guard: {error}") from error
    sentinel = sentinel or Given()
    if "sentinel" not in stored and (sentinel.model, sentinel.weights) != (None, None):
        raise ValueError(f"{path}: was fitted with no sentinel; fit a new guard with it")
    classifier = stored["model"].classifier(path, model, geometry, seed)
    if "sentinel" in stored:
        if not isinstance(sentinel.model, torch.nn.Module):
            sentinel = replace(sentinel, device=classifier.device)
        classifier.sentinel = stored["sentinel"].classifier(path, sentinel, geometry, seed)
    detector.to(classifier.device)
    digests = [bound.header["fingerprint"] for bound in stored.values()]
    # A guard of format 1 keeps the float32 scores that it has always given.
    return Contents(
        classifier, detector, name, calibration, digests, header.get("low_precision", False)
    )


@dataclass(frozen=True)
class _Bound:
    """What a file knows of the model or of the sentinel."""

    role: str
    header: dict[str, Any]
    probe_logits: Tensor

    def classifier(self, path: PathLike, given: Given, geometry: Geometry, seed: int) -> Classifier:
        """The network with the guard's preprocessing, if it is the one that the guard knows."""
        role, stored, name = self.role, self.header, self.header["name"]
        # The stored name is checked here too, or an edited file could name Python code.
        if given.model is None and not runs_no_code(str(name)):
            reason = f"{name} is gone" if name else "a guard file never runs code"
            raise ValueError(
                f"{path}: {reason}, so give its {role} again (--{role}, and {ROLES[role][1]} if "
                "you used it)"
            )
        model = name if given.model is None else given.model
        loaded = resolve_model(model, given.weights, given.device)
        if (found := fingerprint(loaded.module)) != stored["fingerprint"]:
            raise ValueError(
                f"{path}: fitted on another {role}: its weights' fingerprint is "
                f"{stored['fingerprint'][:12]}, and this {role}'s is {found[:12]}; give the same "
                "weights in the same precision, or fit a new guard"
            )
        remembered = {key: stored[key] for key in ("mean", "std", "class_names")}
        takes = stored.get("takes") and tuple(stored["takes"])
        loaded = replace(loaded, name=loaded.name or name, takes=takes, **remembered)
        classifier = checked(loaded, geometry, seed, given.batch_size)
        if not self._answers_alike(classifier):
            raise ValueError(
                f"{path}: fitted on another {role}: this one has the same weights but gives other "
                "answers, so its code differs; fit a new guard"
            )
        return classifier

    def _answers_alike(self, classifier: Classifier) -> bool:
        with torch.no_grad():
            found, expected = classifier(classifier.probe()).cpu(), self.probe_logits
        if found.shape != expected.shape:
            return False
        # Another device draws other random numbers.
        tolerance = PROBE_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
        return classifier.is_random or torch.allclose(found, expected, 0, tolerance, equal_nan=True)
