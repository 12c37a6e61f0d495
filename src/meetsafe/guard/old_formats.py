"""Converting guard files of formats 1 and 2 as they are read. No other module knows of them."""

from typing import Any

import torch
from torch import Tensor

from meetsafe.models.classifier import Classifier
from meetsafe.support.feedback import warn

Header = dict[str, Any]
Tensors = dict[str, Tensor]

# In old files, these settings hold what fitting chose, not what the user gave.
ON_ONE_LAYER = ("lrd", "lof", "lid", "lrd-brisque", "kernel-density", "class-mixtures", "extremes")
OVERWRITTEN = {kind: ["layer"] for kind in ON_ONE_LAYER} | {
    "second-view": ["view"],
    "squeezing": ["bits"],
    "bayes-distance": ["features", "bayesian"],
}
# Only the `default` detector had heads that referred to its columns by number.
DEFAULT_COLUMNS = ("noise", "low-margin", "view-margin", "view-drop", "imprint")
TAIL_TENSORS = {
    "columns.zero": "zero",
    "columns.unit": "unit",
    "slack": "flat_width",
    "sums.zero": "sum_zero",
    "sums.unit": "sum_unit",
}
HEAD = "detector.head."
SENTINEL_SHARE = 0.83
# This key marks a network that may be an Inception or a GoogLeNet with `transform_input` off.
UNTRANSFORMED = "may_lack_transform_input"


def upgraded(header: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """Return a file's contents in the current format."""
    if "networks" in header:
        return header, tensors
    detector = header["detector"]
    # A guard of format 1 keeps the float32 scores that it has always given.
    header = {"low_precision": False, **header, "findings": {}, "sentinels": [], "harmless": []}
    header["networks"] = [{"takes": None, **header["model"]}]
    tensors["probe_logits.0"] = tensors["probe_logits"]
    tensors |= {f"scale.{name}": torch.empty(0) for name in ("shares", "zero", "unit")}
    if detector["head"]["kind"] == "shared-alarms":
        _separate_sentinel(header, tensors)
    for place, signal in enumerate(detector["signals"]):
        tensors[f"detector.signals.{place}.dither_filters"] = torch.empty(0)
        if signal["kind"] == "lid":
            signal["resolution"] = 0.0
        signal |= {f"chosen_{name}": signal[name] for name in OVERWRITTEN.get(signal["kind"], ())}
        if signal["kind"] == "uncertainty":
            signal["chosen_layer"] = signal.pop("layer")
    _merge_tail_heads(detector, tensors)
    for network in header["networks"]:
        network[UNTRANSFORMED] = True
    return header, tensors


def transform_input_of(classifier: Classifier) -> bool | None:
    """Return that setting of an Inception or a GoogLeNet that we built, or None for any other."""
    return (
        getattr(classifier.module, "transform_input", None) if classifier.model.hub_name else None
    )


def restore_transform_input(classifier: Classifier, probe_logits: Tensor) -> None:
    """Turn `transform_input` off if the stored logits show that it was off during the fit.

    The first release left it off for a torchvision model that was given a file of weights.
    """
    if not transform_input_of(classifier):
        return
    module: Any = classifier.module
    gaps = {}
    for module.transform_input in (True, False):
        logits = classifier(classifier.probe()).cpu()
        gaps[module.transform_input] = float(torch.dist(logits, probe_logits))
    module.transform_input = min(gaps, key=gaps.__getitem__)
    if not module.transform_input:
        warn(
            f"this guard was fitted by a release that ran {classifier.model.hub_name} without "
            "transform_input, and it still runs that way. Weights that were fine-tuned from the "
            "published ones need that option, so fit a new guard"
        )


def _separate_sentinel(header: Header, tensors: Tensors) -> None:
    """Convert an old file, whose sentinel is the last signal and is scaled by an outer head."""
    detector = header["detector"]
    smoothing = detector["signals"].pop()["smoothing"]
    header["sentinels"] = [
        {"kind": "robust", "name": "sentinel", "smoothing": smoothing, "agreement": None}
    ]
    header["networks"].append(header["sentinel"])
    detector["head"] = detector["head"]["inner"]
    tensors["probe_logits.1"] = tensors["sentinel_probe_logits"]
    for name in ("zero", "unit"):
        both = tensors.pop(HEAD + name)
        tensors[f"scale.{name}"], tensors[f"sentinel.0.scale.{name}"] = both[:-1], both[-1:]
    portions = torch.tensor(detector["head"].get("portions") or [1] * len(tensors["scale.zero"]))
    tensors["scale.shares"] = (1 - SENTINEL_SHARE) * portions.double() / portions.sum()
    tensors["sentinel.0.scale.shares"] = torch.tensor([SENTINEL_SHARE], dtype=torch.float64)
    tensors |= {key.replace(HEAD + "head.", HEAD): value for key, value in tensors.items()}


def _merge_tail_heads(detector: Header, tensors: Tensors) -> None:
    head = detector["head"]
    if head["kind"] in ("summed-tails", "tolerant-tails"):
        groups = [[DEFAULT_COLUMNS[column] for column in group] for group in head["groups"]]
        detector["head"] = {
            "kind": "tail-maximum",
            "sums": [group for group in groups if len(group) > 1],
            "noise_tolerant": [DEFAULT_COLUMNS[column] for column in head.get("forgiving", ())],
        }
        members = [[name in group for name in DEFAULT_COLUMNS] for group in groups]
        tensors[HEAD + "members"] = torch.tensor(members, dtype=torch.float64)
        tensors |= {
            HEAD + n: tensors[HEAD + o] for o, n in TAIL_TENSORS.items() if HEAD + o in tensors
        }
    if detector["head"]["kind"] == "tail-maximum":
        for name in ("members", *TAIL_TENSORS.values()):
            tensors.setdefault(HEAD + name, torch.empty(0))
