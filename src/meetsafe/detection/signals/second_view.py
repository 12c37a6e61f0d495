"""How the prediction changes when the image is transformed a little."""

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.margins import margin
from meetsafe.ops.views import VIEWS, raise_contrast
from meetsafe.support.registry import check_choice

SAMPLE, LARGE_SAMPLE = 512, 96
SHRINKING, SHRINKABLE = "mirror-shrink", 160
# A view may change this much larger a share of clean predictions than the gentlest view does.
TOLERATED_LOSS = 0.1


class SecondView(Signal):
    """Minus the predicted class's margin in a second view, and how far that margin dropped.

    Unless `view` is given, it is the most disruptive one that clean predictions survive: mirroring
    suits photos and ruins digits, and only large images can be shrunk.
    Line art also has its contrast raised.
    """

    kind = "second-view"
    names = ("view-margin", "view-drop")
    tolerates_rounding = True
    # It costs a pass through the model.
    least_worth = 0.1
    settings = ("view",)
    learned = ("chosen_view", "contrast")

    def __init__(self, view: str = "") -> None:
        super().__init__()
        if view:
            check_choice("view", view, VIEWS)
        self.view, self.chosen_view, self.contrast = view, view, False

    def fit(self, fitting: FittingSet) -> None:
        self.contrast = fitting.is_line_art
        classifier = fitting.classifier.run_with(fitting.fast)
        if self.view == SHRINKING and not _takes_smaller(classifier):
            raise ValueError(f"the view {SHRINKING} needs a model that takes smaller images too")
        if self.view:
            return
        is_large = min(classifier.geometry.shape[1:]) >= SHRINKABLE
        shrinks = is_large and _takes_smaller(classifier)
        images = fitting.images[: LARGE_SAMPLE if is_large else SAMPLE]
        kept = {name: 0.0 for name in VIEWS if shrinks or name != SHRINKING}
        for batch in images.tracked("Choosing a view"):
            label = classifier(batch).argmax(1)
            for name in kept:
                seen = classifier(VIEWS[name](batch)).argmax(1)
                kept[name] += int((seen == label).sum()) / len(images)
        enough = max(kept.values()) - TOLERATED_LOSS
        self.chosen_view = next(name for name in kept if kept[name] >= enough)

    def views(self, images: Tensor) -> list[Tensor]:
        return [VIEWS[self.chosen_view](raise_contrast(images) if self.contrast else images)]

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        second = margin(self.view_logits(images, trace, classifier)[0], trace.label)
        return torch.stack([-second, margin(trace.logits, trace.label) - second], 1)


def _takes_smaller(classifier: Classifier) -> bool:
    try:
        return bool(classifier(VIEWS[SHRINKING](classifier.probe())).isfinite().all())
    except Exception:  # Each model has its own way to refuse a size.
        return False
