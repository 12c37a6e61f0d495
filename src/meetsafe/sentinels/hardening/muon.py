"""Muon (Jordan et al. 2024) for convolutions, which learns far faster than Adam in a short run.

PyTorch's own takes only matrices, and works in bfloat16, which is very slow on most processors.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM, WEIGHT_DECAY = 0.85, 0.05
# Odd polynomials that together take singular values towards 1 (Amsel et al. 2025).
POLYNOMIALS = ((8.287, -23.596, 17.3), (4.107, -2.948, 0.545), (3.949, -2.909, 0.552))


def orthogonalised(matrix: Tensor) -> Tensor:
    """A wide matrix with the same singular vectors, and singular values between 0 and 2."""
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
