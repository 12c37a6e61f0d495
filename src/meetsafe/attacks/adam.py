"""The Adam optimiser for a batch that shrinks as images finish. `torch.optim` cannot do that."""

import torch
from torch import Tensor

DECAY, SQUARE_DECAY, EPSILON = 0.9, 0.999, 1e-8


class Adam:
    def __init__(self, like: Tensor) -> None:
        self.mean, self.square, self.taken = torch.zeros_like(like), torch.zeros_like(like), 0

    def keep(self, rows: Tensor) -> None:
        self.mean, self.square = self.mean[rows], self.square[rows]

    def moments(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Update the running means of the gradient and of its square, and return them unbiased."""
        self.taken += 1
        self.mean.lerp_(gradient, 1 - DECAY)
        self.square.mul_(SQUARE_DECAY).addcmul_(gradient, gradient, value=1 - SQUARE_DECAY)
        return self.mean / (1 - DECAY**self.taken), self.square / (1 - SQUARE_DECAY**self.taken)

    def direction(self, gradient: Tensor) -> Tensor:
        """Update the moments, and return the step for a learning rate of 1."""
        return adam_direction(*self.moments(gradient))


def adam_direction(mean: Tensor, square: Tensor) -> Tensor:
    """Return Adam's step for these moments, both of which it overwrites."""
    return mean.div_(square.sqrt_().add_(EPSILON)).nan_to_num_(0.0)
