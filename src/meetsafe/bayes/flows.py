"""Masked RealNVP with a gate (Louizos and Welling 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STEPS, GATE_BIAS = 2, 2.0


class Flow(nn.Module):
    """Each step keeps every second entry, and moves the others towards a function of those.

    The masks are fixed and complementary. At the start that function is 1, so that a vector of
    ones, which leaves trained weights as they are, maps to itself.
    """

    def __init__(self, length: int, hidden: int) -> None:
        super().__init__()
        self.to_hidden = nn.Parameter(torch.randn(STEPS, hidden, length) / length**0.5)
        self.hidden_bias = nn.Parameter(torch.zeros(STEPS, hidden))
        self.to_goal = nn.Parameter(torch.zeros(STEPS, length, hidden))
        self.goal_bias = nn.Parameter(torch.ones(STEPS, length))
        self.to_gate = nn.Parameter(torch.zeros(STEPS, length, hidden))
        self.gate_bias = nn.Parameter(torch.full((STEPS, length), GATE_BIAS))

    def transform(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moved points, shaped (..., length), and the log-determinant at each."""
        places = torch.arange(points.shape[-1], device=points.device)
        log_determinant = points.new_zeros(points.shape[:-1])
        for step in range(STEPS):
            kept = places % 2 == step % 2
            hidden = F.linear(points * kept, self.to_hidden[step], self.hidden_bias[step]).tanh()
            goal = F.linear(hidden, self.to_goal[step], self.goal_bias[step])
            log_gate = F.logsigmoid(F.linear(hidden, self.to_gate[step], self.gate_bias[step]))
            log_gate = log_gate * ~kept
            points = points + log_gate.expm1() * (points - goal)
            log_determinant = log_determinant + log_gate.sum(-1)
        return points, log_determinant
