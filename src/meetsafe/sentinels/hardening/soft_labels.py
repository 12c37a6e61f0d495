"""The soft labels that a sentinel learns from the user's model, its teacher."""

import time

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.data.images import ImageSet
from meetsafe.models.classifier import NOT_FINITE, Classifier
from meetsafe.support.feedback import progress, warn
from meetsafe.team import Team

# Images are mirrored if the model keeps this share of its answers for their mirror images.
MIRROR_AGREEMENT = 0.7
# Checks on the teacher use this many images.
SAMPLE = 200
FEWEST_LABELS, TOP_CLASSES, CONFIDENCE = 200, 10, 0.87
# Stored labels may differ from the teacher's by this share, since it may have run in bfloat16.
LABEL_TOLERANCE = 0.01


def soft_labels(teacher: Classifier, images: ImageSet, deadline: float, team: Team) -> Tensor:
    """Soft labels for as many of the first images as the teacher can judge before the deadline.

    They are shaped (N, top classes, 2): each class, best first, and its probability.
    """

    def answers(part: ImageSet) -> Tensor:
        if not (logits := teacher(*part)).isfinite().all():
            raise ValueError(
                f"{part.name(part.rows[~logits.isfinite().all(1).cpu().numpy()][0])}: {NOT_FINITE}"
            )
        top = logits.topk(min(TOP_CLASSES, logits.shape[1]))
        return torch.stack([top.indices, top.values], 2).cpu()

    parts, labels, done = images.split(), [], 0
    with progress("Labelling", len(images)) as advance:
        for first in range(0, len(parts), team.size):
            labels.append(torch.cat(team.share(answers, parts[first : first + team.size])))
            advance(len(labels[-1]))
            done += len(labels[-1])
            if team.gather(done >= FEWEST_LABELS and time.monotonic() > deadline)[0]:
                break
    if done < len(images):
        warn(f"there was time to label only {done:,} of {len(images):,} images; allow more")
    classes, logits = torch.cat(labels).unbind(2)
    return torch.stack([classes, _softened(logits)], 2)


def _softened(logits: Tensor) -> Tensor:
    """Probabilities at the temperature that makes the top one `CONFIDENCE` on average."""
    scales = torch.logspace(-2, 2, 80) / (logits[:, 0] - logits[:, 1]).mean().clamp(min=1e-30)
    confidence = torch.stack([(scale * logits).softmax(1)[:, 0].mean() for scale in scales])
    return (scales[(confidence - CONFIDENCE).abs().argmin()] * logits).softmax(1)


def as_targets(labels: Tensor, classes: int) -> Tensor:
    """Soft labels as a probability for every class."""
    return labels.new_zeros(len(labels), classes).scatter(1, labels[..., 0].long(), labels[..., 1])


def gives_labels(teacher: Classifier, images: ImageSet, labels: Tensor) -> bool:
    """Whether stored labels are this teacher's: their logs must be proportional to its logits."""
    classes, probabilities = labels[:SAMPLE].unbind(2)
    logits = torch.cat([teacher(batch).cpu() for batch in images[: len(classes)]])
    stored, found = (
        (each - each[:, :1])[probabilities > 1e-30]
        for each in (probabilities.log(), logits.gather(1, classes.long()))
    )
    gap = F.normalize(stored, dim=0) - F.normalize(found, dim=0)
    return bool(gap.norm() <= LABEL_TOLERANCE)


def is_mirror_invariant(teacher: Classifier, images: ImageSet, labels: Tensor) -> bool:
    sample = images[:SAMPLE]
    mirrored = torch.cat([teacher(batch.flip(3)).argmax(1).cpu() for batch in sample])
    return float((mirrored == labels[: len(sample), 0, 0]).float().mean()) >= MIRROR_AGREEMENT
