"""A seeded stream of augmented batches, which can restart at any step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from meetsafe.team import Team
from meetsafe.training.examples import Examples, augmented, draw_augmentations

# Batch normalisation needs this many images on each rank.
FEWEST_PER_RANK = 2


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@dataclass(frozen=True)
class Batches:
    """`size` counts all ranks' images together. Images are shifted by up to `shift` pixels."""

    examples: Examples
    size: int
    flip: bool
    shift: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def stream(
        self, first: int, team: Team, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's part of each batch from step `first` on. Each epoch has its own seed."""
        pixels, labels, per_epoch = self.examples.pixels, self.examples.labels, self.per_epoch
        if len(labels) // per_epoch < FEWEST_PER_RANK * team.size:
            raise ValueError(f"a batch needs at least {FEWEST_PER_RANK * team.size} images")
        if device.type == "cuda" and 4 * pixels.numel() < torch.cuda.mem_get_info(device)[0]:
            pixels = pixels.to(device)
        for epoch in count(first // per_epoch):
            generator = torch.Generator().manual_seed(seed_from(self.seed, epoch))
            order = torch.randperm(len(labels), generator=generator)
            draws = draw_augmentations(len(order), generator, flip=self.flip, shift=self.shift)
            columns = order.to(pixels.device), draws.to(device), labels[order].to(device)
            # Splitting evenly avoids a small last batch.
            steps = list(zip(*(column.tensor_split(per_epoch) for column in columns), strict=True))
            for step in steps[max(0, first - epoch * per_epoch) :]:
                rows, own_draws, own_labels = (part[team.rank :: team.size] for part in step)
                yield augmented(pixels[rows].to(device), own_draws), own_labels
