"""Sets of images without duplicates, and how they are divided for fitting and calibration."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from meetsafe.data.hashes import image_hashes
from meetsafe.data.images import ImageSet
from meetsafe.ops.conformal import images_needed
from meetsafe.support.feedback import progress, short_list, warn


@dataclass(frozen=True)
class UniqueImages:
    """A set of images without duplicates, and their hashes."""

    images: ImageSet
    hashes: Tensor

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, which: Any) -> Self:
        return type(self)(self.images[which], self.hashes[which])

    @classmethod
    def of(cls, images: ImageSet, seed: int) -> Self:
        """Keep one copy of each image, in an order that depends only on the seed and the pixels.

        Files that cannot be read are left out with a warning; any other bad image is an error.
        """
        hashes, readable = np.empty(len(images), np.int64), np.ones(len(images), bool)
        failures, done = [], 0
        with progress("Reading images", len(images)) as advance:
            for batch in images.batches():
                hashes[done : done + len(batch.rows)] = image_hashes(batch.pixels).numpy()
                for position, error in batch.errors.items():
                    readable[done + position] = False
                    failures.append(f"{images.name(batch.rows[position])}: {error}")
                    if not images.source.holds_files:
                        raise ValueError(failures[0])
                done += len(batch.rows)
                advance(len(batch.rows))
        if failures:
            warn(f"left out {len(failures)} unreadable: {short_list(failures)}")
        unique, first = np.unique(hashes[readable], return_index=True)
        if duplicates := int(readable.sum()) - len(unique):
            warn(f"left out {duplicates} duplicate images")
        order = np.random.default_rng(seed).permutation(len(unique))
        return cls(images[readable][first[order]], torch.from_numpy(unique[order]))

    def without(self, hashes: Tensor | None, why: str) -> Self:
        if hashes is None or not (known := torch.isin(self.hashes, hashes)).any():
            return self
        warn(f"left out {int(known.sum()):,} images that {why}")
        return self[~known.numpy()]

    def split(self, rate: float, fewest: int, most: int) -> tuple[Self, Self]:
        """Return up to half of the images for fitting, and the rest for calibration."""
        needed = images_needed(rate)
        if len(self) < fewest + needed:
            parts = f": {fewest} to fit and {needed} to hold out" if fewest else ""
            raise ValueError(
                f"an alarm rate of {rate * 100:g}% needs at least {fewest + needed} distinct clean "
                f"images{parts}, but there are {len(self)}. Add images or raise the rate"
            )
        learned = max(fewest, min(most, len(self) // 2, len(self) - needed))
        # Calibration reads in the source's own order, which a disk serves faster.
        rest = learned + np.argsort(self.images.rows[learned:])
        return self[:learned], self[rest]
