"""Linear classifiers of clean against FGSM images."""

from typing import Any

from torch import Tensor

from meetsafe.detection.heads.base import StandardisingHead


class Logistic(StandardisingHead):
    """Scores an image by the log-odds that it is attacked, from logistic regression.

    It is trained on the standardised values of clean images and of their FGSM versions. It takes no
    arguments, and gives one alarm.
    """

    kind = "logistic"
    fitted = (*StandardisingHead.fitted, "weights", "bias")
    supervised = True
    weights: Tensor
    bias: Tensor

    def learner(self) -> Any:
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(max_iter=1000)

    def learn(self, points: Tensor, is_attacked: Tensor, seed: int) -> None:
        found = self.learner().fit(points.cpu().numpy(), is_attacked.numpy())
        self.weights = points.new_tensor(found.coef_)
        self.bias = points.new_tensor(found.intercept_)

    def forward(self, values: Tensor) -> Tensor:
        return self.standardised(values) @ self.weights.T + self.bias


class LinearSvm(Logistic):
    """The decision value of a linear support vector machine."""

    kind = "linear-svm"

    def learner(self) -> Any:
        from sklearn.svm import LinearSVC

        return LinearSVC(dual=False)
