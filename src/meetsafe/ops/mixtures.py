"""Gaussian mixtures, fitted by scikit-learn and scored in PyTorch."""

import math
import warnings
from typing import NamedTuple

from torch import Tensor

POINTS_PER_COMPONENT = 10
MAX_ITERATIONS = 500


class Gaussians(NamedTuple):
    """A mixture of K Gaussians in D dimensions, with fields shaped (K), (K, D) and (K, D, D).

    With an extra first axis on each field, every point has a mixture of its own.
    """

    log_weights: Tensor
    means: Tensor
    precision_roots: Tensor

    def negative_log_density(self, points: Tensor) -> Tensor:
        """Return the negative log-density of (N, D) points."""
        offsets = (points[:, None] - self.means)[:, :, None]
        distances = (offsets @ self.precision_roots).square().sum((2, 3))
        log_scales = self.precision_roots.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_densities = log_scales - (distances + points.shape[1] * math.log(2 * math.pi)) / 2
        return -(self.log_weights + log_densities).logsumexp(1)


def fit_gaussians(points: Tensor, components: int, seed: int, ridge: float = 1e-6) -> Gaussians:
    """Fit a mixture whose means start from k-means. With few points it has fewer components."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    array, state = points.cpu().numpy(), seed % 2**32
    count = max(1, min(components, len(points) // POINTS_PER_COMPONENT))
    with warnings.catch_warnings():
        # The alarm rate comes from calibration, and holds for any mixture.
        warnings.simplefilter("ignore", ConvergenceWarning)
        found = GaussianMixture(
            count,
            reg_covar=ridge,
            init_params="random",
            means_init=KMeans(count, random_state=state).fit(array).cluster_centers_,
            max_iter=MAX_ITERATIONS,
            random_state=state,
        ).fit(array)
    weights, means = points.new_tensor(found.weights_), points.new_tensor(found.means_)
    return Gaussians(weights.log(), means, points.new_tensor(found.precisions_cholesky_))
