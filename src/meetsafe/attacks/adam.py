"""The Adam optimiser for a batch that shrinks as images finish. `torch.optim` cannot do that."""

import torch
from torch import Tensor

DECAY, SQUARE_DECAY, EPSILON = 0.9, 0.999, 1e-8


class Adam:
    def __init__(self, like: Tensor) -> None:
        self.mean, self.square, self.taken = torch.zeros_like(like), torch.zeros_like(like), 0

    def keep(self, rows: Tensor) -> None:
        self.mean, self.square = self.mean[rows], self.square[rows]

    def direction(self, gradient: Tensor) -> Tensor:
        """Update the moments, and return the step for a learning rate of 1."""
        self.taken += 1
        self.mean.lerp_(gradient, 1 - DECAY)
        self.square.mul_(SQUARE_DECAY).addcmul_(gradient, gradient, value=1 - SQUARE_DECAY)
        spread = (self.square / (1 - SQUARE_DECAY**self.taken)).sqrt_().add_(EPSILON)
        return (self.mean / (1 - DECAY**self.taken)).div_(spread).nan_to_num_(0.0)
