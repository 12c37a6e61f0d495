"""How the prediction fares when the image is moved a little."""

import torch
from torch import Tensor

from meetsafe.classifier import Classifier, Trace
from meetsafe.ops.margins import margin
from meetsafe.ops.views import VIEWS, raise_contrast
from meetsafe.registry import check_choice
from meetsafe.signals.base import Lesson, Signal

SAMPLE = 512
# A view may lose this many more of the clean predictions than the gentlest view does.
TOLERATED_LOSS = 0.1


class SecondView(Signal):
    """Minus the predicted class's margin in a second view, and how far that margin dropped.

    Unless `view` is given, it is the most disruptive one that clean predictions survive: mirroring
    suits photos and ruins digits. Line art also has its contrast raised.
    """

    kind = "second-view"
    names = ("view-margin", "view-drop")
    tolerates_rounding = True
    settings = ("view", "contrast")

    def __init__(self, view: str = "", contrast: bool = False) -> None:
        super().__init__()
        if view:
            check_choice("view", view, VIEWS)
        self.view, self.contrast = view, contrast

    def fit(self, lesson: Lesson) -> None:
        self.contrast = lesson.is_line_art
        if self.view:
            return
        images, predict = lesson.images[:SAMPLE], lesson.classifier.quick_logits
        kept = dict.fromkeys(VIEWS, 0.0)
        for batch in images.tracked("Choosing a view"):
            label = predict(batch).argmax(1)
            for name, view in VIEWS.items():
                kept[name] += int((predict(view(batch)).argmax(1) == label).sum()) / len(images)
        self.view = next(v for v in VIEWS if kept[v] >= max(kept.values()) - TOLERATED_LOSS)

    def views(self, images: Tensor) -> list[Tensor]:
        return [VIEWS[self.view](raise_contrast(images) if self.contrast else images)]

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        second = margin(self.view_logits(images, trace, classifier)[0], trace.label)
        return torch.stack([-second, margin(trace.logits, trace.label) - second], 1)
