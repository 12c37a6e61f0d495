"""Guard files. docs/formats.md describes the layout."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meetsafe.data.geometry import Geometry
from meetsafe.detection.base import Detector
from meetsafe.detection.registry import DETECTORS
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.judge import Judge, judging_execution
from meetsafe.guard.old_formats import (
    UNTRANSFORMED,
    restore_transform_input,
    transform_input_of,
    upgraded,
)
from meetsafe.guard.scorer import Scorer
from meetsafe.models.classifier import Classifier, plain_mode
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.classifier.setup import checked
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike, resolve_model, runs_no_code
from meetsafe.models.weights import is_safetensors
from meetsafe.sentinels.base import Sentinel
from meetsafe.sentinels.registry import SENTINELS
from meetsafe.support.parts import restore_buffers
from meetsafe.support.storage import PathLike, read_file, write_file

KIND, VERSION = "guard", 3
CALIBRATION_TENSORS = ("scores", "held_out", "learned")
REMEMBERED = ("mean", "std", "class_names", "takes")
# As a share of the largest logit. It is wide enough for half precision on other hardware.
PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Given:
    """A network as the user gives it again. Without `model`, the name in the file must do."""

    model: ModelLike | None = None
    weights: PathLike | None = None
    device: str | torch.device | None = None
    batch_size: int | None = None


@plain_mode()
def write_guard(path: PathLike, judge: Judge) -> None:
    judge.check_weights()
    scorer, networks = judge.scorer, []
    tensors = scorer.state_dict()
    tensors |= {f"calibration.{n}": getattr(scorer.calibration, n) for n in CALIBRATION_TENSORS}
    for place, each in enumerate(scorer.classifiers):
        facts = {key: getattr(each.model, key) for key in ("name", "weights", *REMEMBERED)}
        if transform_input_of(each) is False:
            facts[UNTRANSFORMED] = True
        facts["steady"] = not (each.description.is_random or each.description.batch_dependent)
        networks.append({"fingerprint": judge.fingerprints[place], **facts})
        tensors[f"probe_logits.{place}"] = each(each.probe())
    header = {
        "name": judge.name,
        "networks": networks,
        "detector": scorer.detector.describe(),
        "sentinels": [sentinel.describe() for sentinel in scorer.sentinels],
        "alarm_rate": scorer.calibration.rate,
        "harmless": scorer.harmless,
        "seed": scorer.classifier.seed,
        "geometry": asdict(scorer.classifier.geometry),
        "low_precision": judge.execution.low_precision,
        "findings": judge.findings,
    }
    write_file(path, KIND, VERSION, header, tensors)


@plain_mode()
def read_guard(
    path: PathLike,
    model: Given,
    sentinels: Mapping[str, Sequence[Given]] | None = None,
    *,
    exact: bool = False,
) -> Judge:
    """Open a guard file of any released format, with the networks that the user gives again.

    `sentinels` holds those networks by the argument of `load` that they came in, in order.
    """
    stored = read_file(path, KIND, VERSION)
    try:
        return _rebuilt(*upgraded(*stored), model, sentinels or {}, exact)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path}: this release cannot use the guard: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _rebuilt(
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    model: Given,
    sentinels: Mapping[str, Sequence[Given]],
    exact: bool,
) -> Judge:
    def network(place: int, role: str, given: Given, load: Callable[..., Model]) -> Classifier:
        stored, geometry = header["networks"][place], Geometry(**header["geometry"])
        # A model that the user gives again may have other code, so it is probed in full.
        steady = given.model is None and stored.get("steady", False)
        bound = _bound(role, stored, given, load)
        classifier = checked(bound, geometry, header["seed"], given.batch_size, steady=steady)
        if stored.get(UNTRANSFORMED):
            restore_transform_input(classifier, tensors[f"probe_logits.{place}"])
        _check_answers(role, classifier, tensors[f"probe_logits.{place}"])
        return classifier

    DETECTORS.import_all()  # A signal can be rebuilt only once its class has been imported.
    detector, described = Detector.rebuild(header["detector"]), header["sentinels"]
    classifier, rebuilt = network(0, "model", model, resolve_model), []
    waiting = {argument: list(networks) for argument, networks in sentinels.items()}
    for place, description in enumerate(described, 1):
        kind = SENTINELS[description["kind"]]
        given = waiting[kind.argument].pop(0) if waiting.get(kind.argument) else Given()
        if not isinstance(given.model, torch.nn.Module):
            given = replace(given, device=classifier.module_device)
        own = network(place, kind.argument, given, kind.load_network)
        rebuilt.append(Sentinel.rebuild(description, classifier=own))
    # A backbone that fitting dropped is not needed, and giving it does no harm.
    if waiting.get("sentinel"):
        count = len(sentinels["sentinel"]) - len(waiting["sentinel"])
        raise ValueError(f"was fitted with {count or 'no'} sentinel; fit a new guard to add one")
    scorer = Scorer(classifier, detector, rebuilt, header["harmless"])
    restore_buffers(scorer, tensors)
    parts = (tensors[f"calibration.{name}"] for name in CALIBRATION_TENSORS)
    scorer.to(classifier.device).calibration = Calibration(header["alarm_rate"], *parts)
    execution = judging_execution(scorer, exact=exact, low_precision=header["low_precision"])
    fingerprints = [each["fingerprint"] for each in header["networks"]]
    return Judge(scorer, header["name"], fingerprints, execution, header["findings"])


def _bound(role: str, stored: dict[str, Any], given: Given, load: Callable[..., Model]) -> Model:
    """Return the network with the guard's preprocessing, if it has the weights that it had then."""
    name = stored["name"]
    # The stored name is checked here too, or an edited file could name Python code.
    if given.model is None and not runs_no_code(str(name)):
        reason = f"{name} is gone" if name else "a guard file never runs code"
        weights = {"model": "--weights", "sentinel": "--sentinel-weights"}.get(role)
        also = f", and {weights} if you used it" if weights else ""
        raise ValueError(f"{reason}, so give its {role} again (--{role}{also})")
    if given.model is None:
        given = replace(given, model=name, weights=given.weights or _stored_weights(role, stored))
    loaded = load(given.model, given.weights, given.device)
    if (found := fingerprint(loaded.module)) != stored["fingerprint"]:
        raise ValueError(
            f"fitted on another {role}: its weights' fingerprint is {stored['fingerprint'][:12]}, "
            f"and this {role}'s is {found[:12]}; give the same weights in the same precision, or "
            "fit a new guard"
        )
    remembered: dict[str, Any] = {key: stored[key] and tuple(stored[key]) for key in REMEMBERED}
    if loaded.name is None:
        remembered |= {"name": name, "weights": stored.get("weights")}
    return replace(loaded, **remembered)


def _stored_weights(role: str, stored: dict[str, Any]) -> Path | None:
    """Return the weights file that goes with the stored name, if opening it unasked is safe."""
    if stored.get("weights") is None:
        return None
    path, option = Path(stored["weights"]), "--weights" if role == "model" else f"--{role}-weights"
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise ValueError(f"{path} is gone, so give its {role}'s weights again ({option})")
    if not is_safetensors(path):
        raise ValueError(f"a guard file never opens a pickle by itself, so add {option} {path}")
    return path


def _check_answers(role: str, classifier: Classifier, expected: Tensor) -> None:
    found = classifier(classifier.probe()).cpu()
    tolerance = PROBE_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    # A random model cannot be compared, since another device draws other random numbers.
    if found.shape != expected.shape or not (
        classifier.description.is_random
        or torch.allclose(found, expected, 0, tolerance, equal_nan=True)
    ):
        raise ValueError(
            f"fitted on another {role}: this one has the same weights but gives other answers, so "
            "its code differs; fit a new guard"
        )
