"""A Gaussian mixture of clean signal values (Stenhuis et al. 2025, Algorithm 2)."""

import math
import warnings

import torch
from torch import Tensor

from meetsafe.heads.base import Head

IMAGES_PER_COMPONENT = 10
MAX_ITERATIONS = 500


class Mixture(Head):
    """The negative log-density of standardised values (eq. 6). Few images get fewer components."""

    kind = "mixture"
    settings = ("components",)
    fitted = ("centre", "spread", "log_weights", "means", "precision_roots")
    refit_images = 250
    centre: Tensor
    spread: Tensor
    log_weights: Tensor
    means: Tensor
    precision_roots: Tensor

    def __init__(self, components: int = 8) -> None:
        super().__init__()
        self.components = components

    def fit(self, values: Tensor, seed: int) -> None:
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        spread, self.centre = torch.std_mean(values, 0)
        self.spread = torch.where(spread > 0, spread, 1.0)
        points = self._standardised(values).cpu().numpy()
        count = max(1, min(self.components, len(points) // IMAGES_PER_COMPONENT))
        state = seed % 2**32
        with warnings.catch_warnings():
            # The alarm rate comes from calibration, and holds for any mixture.
            warnings.simplefilter("ignore", ConvergenceWarning)
            means = KMeans(count, random_state=state).fit(points).cluster_centers_
            found = GaussianMixture(
                count,
                init_params="random",
                means_init=means,
                max_iter=MAX_ITERATIONS,
                random_state=state,
            ).fit(points)
        self.log_weights = values.new_tensor(found.weights_).log()
        self.means = values.new_tensor(found.means_)
        self.precision_roots = values.new_tensor(found.precisions_cholesky_)

    def forward(self, values: Tensor) -> Tensor:
        offsets = self._standardised(values)[None] - self.means[:, None]
        distances = (offsets @ self.precision_roots).square().sum(2).T
        log_scales = self.precision_roots.diagonal(dim1=1, dim2=2).log().sum(1)
        log_densities = log_scales - (distances + values.shape[1] * math.log(2 * math.pi)) / 2
        return -(self.log_weights + log_densities).logsumexp(1, keepdim=True)

    def blame(self, values: Tensor) -> Tensor:
        return self._standardised(values).abs().argmax(1)

    def _standardised(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.spread
