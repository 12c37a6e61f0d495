"""Dividing clean images between fitting and calibration."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from meetsafe.classifier import Classifier
from meetsafe.data.hashes import image_hashes
from meetsafe.data.images import ImageSet
from meetsafe.data.sources import FileSource
from meetsafe.feedback import progress, short_list, warn
from meetsafe.ops.conformal import images_needed


def parse_share(share: float | str, name: str) -> float:
    """A share from 0 to 1, written as 0.05 or "5%"."""
    try:
        # Moving the exponent gives the very float that the decimal form would.
        value = float(re.sub(r"\s*%\s*$", "e-2", share) if isinstance(share, str) else share)
    except (ValueError, TypeError):
        value = np.nan
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, written as 0.05 or 5%; got {share!r}")
    return value


def parse_rate(rate: float | str) -> float:
    value = parse_share(rate, "the alarm rate")
    if value in (0, 1):
        raise ValueError(f"the alarm rate must be above 0 and below 1, such as 5%; got {rate!r}")
    return value


@dataclass(frozen=True)
class Distinct:
    """Images with no two alike, and their hashes."""

    images: ImageSet
    hashes: Tensor

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, which: Any) -> Self:
        return type(self)(self.images[which], self.hashes[which])

    @classmethod
    def of(cls, images: ImageSet, seed: int) -> Self:
        """One copy of each image, in an order that depends on the seed and the pixels alone.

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
                    if not isinstance(images.source, FileSource):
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

    def unseen_by(self, classifier: Classifier) -> Self:
        """Without what the model or its sentinel is known to have trained on."""
        why = "trained on, since they look too easy"
        unseen = self.without(classifier.model.trained_on, f"the model {why}")
        if classifier.sentinel is None or (model := classifier.sentinel.model).trained_on is None:
            return unseen
        known = model.trained_on
        if model.geometry is not None and model.geometry != self.images.geometry and len(unseen):
            at_its_size = replace(unseen.images, geometry=model.geometry)
            seen = torch.isin(torch.cat([image_hashes(batch) for batch in at_its_size]), known)
            known = torch.cat([known, unseen.hashes[seen]])
        return unseen.without(known, f"the sentinel {why}")

    def split(self, rate: float, fewest: int, most: int) -> tuple[Self, Self]:
        """Up to half the images to learn from, and the rest to calibrate on."""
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
