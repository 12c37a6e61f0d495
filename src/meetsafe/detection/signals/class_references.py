"""Each class's clean features, reduced by PCA, and an image's distance to them."""

import torch
from torch import Tensor

from meetsafe.ops.distances import DISTANCES
from meetsafe.ops.principal import principal_directions
from meetsafe.support.parts import Part

REDUCTIONS = ("mean", "min", "median")
# Classes with fewer clean images share one set of references.
FEWEST_IMAGES = 5
# At most this many pairs of coordinates are compared at once.
CHUNK_VALUES = 2_000_000


class ClassReferences(Part):
    """Holds clean feature vectors, centred on their class's mean and reduced by one shared PCA.

    One PCA needs far fewer clean images than one for each class. `groups` gives each class's row of
    `centres` and `vectors`. The first `counts` vectors of a row are real, and the rest are padding.
    """

    fitted = ("groups", "centres", "directions", "vectors", "counts")
    groups: Tensor
    centres: Tensor
    directions: Tensor
    vectors: Tensor
    counts: Tensor

    def fit(
        self, features: Tensor, labels: Tensor, classes: int, components: int, most: int
    ) -> None:
        """Keep at most `most` vectors of each class, from features shaped (passes, N, channels)."""
        own = labels.bincount(minlength=classes) >= FEWEST_IMAGES
        self.groups = own.cumsum(0) * own
        rows = [~own[labels], *(labels == each for each in own.nonzero()[:, 0])]
        if rows[0].sum() < FEWEST_IMAGES:
            rows[0] = torch.ones_like(rows[0])
        self.centres = torch.stack([features[:, each].mean((0, 1)) for each in rows])
        centred = (each - self.centres[self.groups[labels]] for each in features)
        self.directions = principal_directions(centred).directions.flip(0)[:components].float()
        if len(self.directions) == 0:
            raise ValueError("the chosen features are the same for every image; choose others")
        # Vectors are taken one pass at a time, so that they come from as many images as possible.
        kept = [features[:, each].flatten(0, 1)[:most] for each in rows]
        reduced = [(v - c) @ self.directions.T for v, c in zip(kept, self.centres, strict=True)]
        self.vectors = torch.nn.utils.rnn.pad_sequence(reduced, batch_first=True)
        self.counts = labels.new_tensor([len(each) for each in kept])

    def reduced(self, features: Tensor, labels: Tensor) -> Tensor:
        """Project features shaped (passes, N, channels) to (N, passes, components)."""
        return ((features - self.centres[self.groups[labels]]) @ self.directions.T).transpose(0, 1)

    def forward(self, features: Tensor, labels: Tensor, distance: str, reduce: str) -> Tensor:
        """Return each image's distance to its class's vectors, averaged over the passes."""
        reduced, groups = self.reduced(features, labels), self.groups[labels]
        chunk = max(1, CHUNK_VALUES // (len(features) * self.vectors[0].numel()))
        parts = [
            self._reduce(DISTANCES[distance](own, self.vectors[rows]), self.counts[rows], reduce)
            for own, rows in zip(reduced.split(chunk), groups.split(chunk), strict=True)
        ]
        return torch.cat(parts).mean(1)

    def _reduce(self, distances: Tensor, counts: Tensor, reduce: str) -> Tensor:
        is_padding = torch.arange(distances.shape[2], device=counts.device) >= counts[:, None, None]
        if reduce == "mean":
            return distances.masked_fill(is_padding, 0).sum(2) / counts[:, None]
        if reduce == "min":
            return distances.masked_fill(is_padding, torch.inf).amin(2)
        return distances.masked_fill(is_padding, torch.nan).nanmedian(2).values
