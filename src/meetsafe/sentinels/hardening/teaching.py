"""What the user's model teaches a sentinel: labels, and whether mirroring keeps them."""

import time

import torch
from torch import Tensor

from meetsafe.data.images import ImageSet
from meetsafe.models.classifier import NOT_FINITE, Classifier
from meetsafe.support.feedback import progress, warn
from meetsafe.team import Team

# Images are mirrored if the model keeps this share of its answers for their mirror images.
MIRROR_SAMPLE, MIRROR_AGREEMENT = 200, 0.7
FEWEST_LABELS, LEADING, SURENESS = 200, 10, 0.87


def labels_by(teacher: Classifier, images: ImageSet, deadline: float, team: Team) -> Tensor:
    """Soft labels for as many of the first images as the teacher can judge before the deadline.

    They are shaped (N, leading classes, 2): each class, best first, and its probability.
    """

    def answers(part: ImageSet) -> Tensor:
        if not (logits := teacher(*part)).isfinite().all():
            raise ValueError(
                f"{part.name(part.rows[~logits.isfinite().all(1).cpu().numpy()][0])}: {NOT_FINITE}"
            )
        leading = logits.topk(min(LEADING, logits.shape[1]))
        return torch.stack([leading.indices, leading.values], 2).cpu()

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
    """Probabilities at the temperature that makes any model as sure as `SURENESS` on average."""
    scales = torch.logspace(-2, 2, 80) / (logits[:, 0] - logits[:, 1]).mean().clamp(min=1e-30)
    sureness = torch.stack([(scale * logits).softmax(1)[:, 0].mean() for scale in scales])
    return (scales[(sureness - SURENESS).abs().argmin()] * logits).softmax(1)


def as_targets(labels: Tensor, classes: int) -> Tensor:
    """Soft labels as a probability for every class."""
    return labels.new_zeros(len(labels), classes).scatter(1, labels[..., 0].long(), labels[..., 1])


def survives_mirroring(teacher: Classifier, images: ImageSet, labels: Tensor) -> bool:
    sample = images[:MIRROR_SAMPLE]
    mirrored = torch.cat([teacher(batch.flip(3)).argmax(1).cpu() for batch in sample])
    return float((mirrored == labels[: len(sample), 0, 0]).float().mean()) >= MIRROR_AGREEMENT
