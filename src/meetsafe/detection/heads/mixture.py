"""A Gaussian mixture of clean signal values (Stenhuis et al. 2025, Algorithm 2)."""

from torch import Tensor

from meetsafe.detection.heads.base import StandardisingHead
from meetsafe.ops.mixtures import Gaussians, fit_gaussians


class Mixture(StandardisingHead):
    """Scores an image by its negative log-density under a Gaussian mixture of clean values.

    The values are standardised first. This is equation 6 of Stenhuis et al. (2025).

    Args:
        components: The number of Gaussians. Fewer are used if there are under 10 images for each.
    """

    kind = "mixture"
    settings = ("components",)
    fitted = (*StandardisingHead.fitted, *Gaussians._fields)
    log_weights: Tensor
    means: Tensor
    precision_roots: Tensor

    def __init__(self, components: int = 8) -> None:
        super().__init__()
        self.components = components

    def learn(self, points: Tensor, is_attacked: Tensor, seed: int) -> None:
        found = fit_gaussians(points, self.components, seed)
        self.log_weights, self.means, self.precision_roots = found

    def forward(self, values: Tensor) -> Tensor:
        gaussians = Gaussians(self.log_weights, self.means, self.precision_roots)
        return gaussians.negative_log_density(self.standardised(values))[:, None]
