"""A guarded model as a plain classifier with one more class, which stands for rejection."""

import torch
from torch import Tensor, nn

from meetsafe.guard.judge import Judge
from meetsafe.models.classifier import EXACT


class RejectingModule(nn.Module):
    """Gives the model's logits, and then the largest of them plus the score's excess.

    The user's networks are not submodules, so `train`, `to` and `half` cannot change them.
    """

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self._judge = judge
        # Attack libraries read a model's device from its first parameter.
        self.anchor = nn.Parameter(torch.zeros((), device=judge.scorer.classifier.module_device))
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        self._judge.check_weights()
        scorer = self._judge.scorer
        if images.shape[1:] != (shape := scorer.classifier.geometry.shape):
            raise ValueError(
                f"the module takes a batch of images shaped {shape}, not {tuple(images.shape)}"
            )
        found = scorer(images.float(), EXACT)
        logits = found.logits.nan_to_num(0, 0, 0)
        top, flagged = logits.amax(1), found.flagged.to(logits.device)
        excess = (found.score - scorer.calibration.threshold).nan_to_num(1).to(logits)
        # Rounding to float32 must not turn a flag into a tie, or a pass into one.
        least = 4 * torch.finfo(top.dtype).eps * top.detach().abs().clamp(min=1)
        excess = excess + (least.where(flagged, -least) - excess.detach()) * (excess.abs() < least)
        return torch.cat([logits, (top + excess)[:, None]], 1).to(images.device)
