"""A guard as something to attack."""

from torch import Tensor

from meetsafe.attacks.objective import ChooseClass, Objective, Response
from meetsafe.guard.judge import Judge
from meetsafe.models.classifier import Execution
from meetsafe.sentinels.objective import SentinelObjective


class Guarded(Objective):
    """The model together with all of its guard's alarms."""

    threshold: float

    def __init__(self, judge: Judge) -> None:
        judge.check_weights()
        self._judge, scorer = judge, judge.scorer
        self.classifier, self.layers = scorer.classifier, scorer.detector.layers
        self.threshold = scorer.calibration.threshold
        self.keyed = self.classifier.description.is_random or scorer.detector.keyed
        self._robust, self.harmless = scorer.robust_alarms, scorer.harmless
        if robust := scorer.robust_sentinels:
            alone = [each.objective(each.needed_support(self.threshold)) for each in robust]
            self.robust_part = SentinelObjective.all_of(alone)
            self.robust_part.harmless = self.harmless

    def respond(self, images: Tensor, choose: ChooseClass, execution: Execution) -> Response:
        trace, values = self._judge.scorer.measure(images, execution, choose)
        alarms = (self._judge.scorer.alarms(values) - self.threshold).float()
        return Response(trace.logits, alarms, alarms[:, self._robust])

    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        verdict = self._judge.verdict(images)
        return verdict.label.to(images.device), verdict.flagged.to(images.device)
