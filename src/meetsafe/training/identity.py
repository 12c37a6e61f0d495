"""What makes two training jobs the same, so that a job resumes only its own checkpoint."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from meetsafe.data.geometry import Geometry
from meetsafe.data.labels import Classes
from meetsafe.models.checkpoints import KIND, Checkpoint
from meetsafe.models.classifier import Classifier, plain_mode
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.support.feedback import warn
from meetsafe.support.storage import check_replaceable, tensor_digest
from meetsafe.team import Team

# These facts are rounded differently on other hardware. Each may be off by this share of its norm.
TOLERANCES = {"probe_logits": 0.02, "pixel_statistics": 1e-4}
# How an error message names the facts whose keys would not be clear.
DESCRIPTIONS = {
    "base": "the model's weights",
    "probe_logits": "the model's outputs",
    "hardening": "settings",
    "data": "images or labels",
}


@plain_mode()
def job_identity(
    data: Tensor, geometry: Geometry, classes: Classes, base: Classifier | None, **settings: Any
) -> dict[str, Any]:
    """Everything that affects a job's result, as JSON values.

    Args:
        data: The hashes of the images in their order, and any labels.
        geometry: The input of the network that is trained, with its resize rule.
        classes: The classes of that network.
        base: The model that is fine-tuned or imitated. Its logits on the probe images stand for
            its code, which cannot be hashed.
        **settings: The job's other facts, such as its recipe.
    """
    facts = settings | {
        "data": tensor_digest(data).hex(),
        "geometry": asdict(geometry),
        "classes": classes.count,
        "class_names": classes.names or None,
        "base": base and fingerprint(base.module),
    }
    if base is not None:
        logits = base(base.probe()).nan_to_num(0, 0, 0).flatten().tolist()
        facts |= {"mean": base.model.mean, "std": base.model.std, "probe_logits": logits}
    return dict(json.loads(json.dumps(facts)))


def resumed(path: Path, job: dict[str, Any], team: Team) -> Checkpoint | None:
    """This job's checkpoint, or None if there is no file at `path` yet.

    Only the facts that the checkpoint records are compared; see `records_model`.

    Raises:
        ValueError: If the file is not a checkpoint, or belongs to another job.
    """
    stored = None
    if path.exists():
        check_replaceable(path, KIND)
        stored = Checkpoint.load(path)
        if differing := [
            DESCRIPTIONS.get(name, name.replace("_", " "))
            for name, value in stored.job.items()
            if not _matches(value, job.get(name), TOLERANCES.get(name))
        ]:
            raise other_job(path, ", ".join(differing))
    # No rank may write before all have read.
    team.gather(None)
    return stored


def _matches(stored: Any, wanted: Any, tolerance: float | None) -> bool:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        return stored.items() <= wanted.items()
    if tolerance is None or wanted is None or len(stored) != len(wanted):
        return bool(stored == wanted)
    return math.dist(stored, wanted) <= tolerance * math.hypot(*stored)


def other_job(path: Path, differing: str) -> ValueError:
    return ValueError(
        f"{path}: was trained with other settings or data ({differing}); choose another name"
    )


def records_model(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint says how its base model behaved. Those of the first release do not."""
    return "probe_logits" in checkpoint.job


def warn_unverified(path: Path, facts: str) -> None:
    warn(
        f"{path}: is reused, as the model's weights, the images and the settings match. But an "
        f"earlier release wrote it without recording the model's {facts}; if you have changed "
        "anything there, choose another name"
    )
