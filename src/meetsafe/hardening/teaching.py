"""What the user's model teaches a sentinel: labels, and whether mirroring keeps them."""

import time

import torch
from torch import Tensor

from meetsafe.classifier import Classifier
from meetsafe.data.images import ImageSet
from meetsafe.feedback import progress, warn
from meetsafe.team import Team

# Images are mirrored if the model keeps this share of its answers for their mirror images.
MIRROR_SAMPLE, MIRROR_AGREEMENT = 200, 0.7
FEWEST_LABELS = 200


def labels_by(teacher: Classifier, images: ImageSet, deadline: float, team: Team) -> Tensor:
    """The teacher's answers for as many of the first images as it can judge before the deadline."""

    def answers(part: ImageSet) -> Tensor:
        return teacher(*part).argmax(1).cpu()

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
    return torch.cat(labels)


def survives_mirroring(teacher: Classifier, images: ImageSet, labels: Tensor) -> bool:
    sample = images[:MIRROR_SAMPLE]
    mirrored = torch.cat([teacher(batch.flip(3)).argmax(1).cpu() for batch in sample])
    return float((mirrored == labels[: len(sample)]).float().mean()) >= MIRROR_AGREEMENT
