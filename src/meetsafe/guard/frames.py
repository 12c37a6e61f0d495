"""One verdict for all the frames of an animation, or the pages of a document."""

from dataclasses import replace

import torch

from meetsafe.data.geometry import to_float
from meetsafe.data.images import Shaped
from meetsafe.guard.judge import Judge
from meetsafe.guard.verdict import Verdict


def animation_verdict(judge: Judge, frames: list[Shaped]) -> Verdict:
    """Judge every frame, after `check_weights`, and return one verdict for them all.

    The most suspicious frame decides, at the threshold for a still image. Dividing the alarm rate
    among the frames would let an attacker switch the guard off by adding frames. If a frame has a
    label that is not harmless, the first such frame gives the label. If a frame has no finite
    score, neither has the verdict.
    """
    size, verdicts = judge.scorer.classifier.batch_size, []
    for start in range(0, len(frames), size):
        batch = torch.stack([to_float(frame.pixels) for frame in frames[start : start + size]])
        verdicts.append(judge.verdict(batch))
    each = Verdict.joined(verdicts, "cpu")
    worst = int(each.score.argmax())  # NaN counts as the highest.
    harmful = (~judge.scorer.can_flag(each.label)).nonzero()[:1, 0]
    labelled = each[harmful if len(harmful) else worst]
    return replace(
        each[worst],
        label=labelled.label,
        logits=labelled.logits,
        seen=each.seen.new_tensor([min(frame.seen for frame in frames)]),
        frames=torch.tensor([len(frames)]),
        frame=torch.tensor([worst]),
        frame_labels=each.frame_labels.any(0, keepdim=True),
    )
