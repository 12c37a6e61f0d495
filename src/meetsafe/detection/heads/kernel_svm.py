"""A support vector machine with an RBF kernel, trained on clean against FGSM images."""

from torch import Tensor

from meetsafe.detection.heads.base import StandardisingHead
from meetsafe.ops.neighbours import squared_distances


class KernelSvm(StandardisingHead):
    kind = "kernel-svm"
    fitted = (*StandardisingHead.fitted, "supports", "weights", "bias", "gamma")
    supervised = True
    supports: Tensor
    weights: Tensor
    bias: Tensor
    gamma: Tensor

    def learn(self, points: Tensor, is_attacked: Tensor, seed: int) -> None:
        from sklearn.svm import SVC

        # This is scikit-learn's gamma="scale", whose value it does not expose.
        self.gamma = 1 / (points.shape[1] * points.var(correction=0).clamp(min=1e-12))
        found = SVC(gamma=float(self.gamma)).fit(points.cpu().numpy(), is_attacked.numpy())
        self.supports = points.new_tensor(found.support_vectors_)
        self.weights = points.new_tensor(found.dual_coef_)
        self.bias = points.new_tensor(found.intercept_)

    def forward(self, values: Tensor) -> Tensor:
        kernel = (-self.gamma * squared_distances(self.standardised(values), self.supports)).exp()
        return kernel @ self.weights.T + self.bias
