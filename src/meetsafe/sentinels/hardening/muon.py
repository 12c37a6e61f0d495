"""Muon (Jordan et al. 2024) for convolutions, which learns far faster than Adam in a short run.

PyTorch's own takes only matrices, and works in bfloat16, which is very slow on most processors.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM, WEIGHT_DECAY = 0.85, 0.05
# Odd polynomials that together take singular values towards 1, as in Amsel et al. (2025). Each is
# the minimax fit to 1 on the range left by the one before, starting from [0.0025, 1]. The last is
# scaled by 1.08, which trains slightly better.
POLYNOMIALS = ((8.4052, -24.8508, 18.4246), (4.0695, -3.0173, 0.5666), (3.8891, -2.9006, 0.5714))


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a wide matrix with the same singular vectors and nearly equal singular values."""
    matrix = matrix / (1.01 * matrix.norm() + 1e-12)
    for linear, cubic, quintic in POLYNOMIALS:
        gram = matrix @ matrix.T
        higher = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, higher, matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
    """Each step is about `lr` times as long as its weight."""

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                nesterov = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                step = orthogonalised(nesterov.flatten(1)).view(weight.shape)
                length = group["lr"] * weight.norm() / math.sqrt(len(weight))
                weight.mul_(1 - group["lr"] * WEIGHT_DECAY).addcmul_(step, length, value=-1)
