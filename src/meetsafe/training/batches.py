"""The stream of augmented batches, which any step of can be found again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from meetsafe.team import Team
from meetsafe.training.examples import Examples, augmented, draw_moves

# Batch normalisation needs this many images on each rank.
SMALLEST_SHARE = 2


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@dataclass(frozen=True)
class Batches:
    """`size` is over all ranks. Images are shifted by up to `reach` pixels."""

    examples: Examples
    size: int
    flip: bool
    reach: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.size)

    def stream(
        self, first: int, team: Team, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's part of each step from `first` on. An epoch's number decides its draws."""
        pixels, labels, per_epoch = self.examples.pixels, self.examples.labels, self.per_epoch
        if len(labels) // per_epoch < SMALLEST_SHARE * team.size:
            raise ValueError(f"a batch needs at least {SMALLEST_SHARE * team.size} images")
        if device.type == "cuda" and 4 * pixels.numel() < torch.cuda.mem_get_info(device)[0]:
            pixels = pixels.to(device)
        for epoch in count(first // per_epoch):
            generator = torch.Generator().manual_seed(seed_from(self.seed, epoch))
            order = torch.randperm(len(labels), generator=generator)
            moves = draw_moves(len(order), generator, flip=self.flip, reach=self.reach)
            columns = order.to(pixels.device), moves.to(device), labels[order].to(device)
            # Batches of nearly one size leave no small last one.
            steps = list(zip(*(column.tensor_split(per_epoch) for column in columns), strict=True))
            for step in steps[max(0, first - epoch * per_epoch) :]:
                rows, own_moves, own_labels = (part[team.rank :: team.size] for part in step)
                yield augmented(pixels[rows].to(device), own_moves), own_labels
