import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC, LinearSVC

from meetsafe.detection.alarm_scale import AlarmScale
from meetsafe.detection.heads.base import Samples
from meetsafe.detection.heads.kernel_svm import KernelSvm
from meetsafe.detection.heads.linear import LinearSvm, Logistic
from meetsafe.detection.heads.mixture import Mixture
from meetsafe.detection.heads.tail_maximum import TailMaximum

VALUES = torch.from_numpy(np.random.default_rng(0).gamma(2, size=(600, 3)) * [1e-9, 1, 1e9])


def samples(clean, attacked=None, noisy=None):
    return Samples("abc"[: clean.shape[1]], clean, lambda: attacked, lambda: noisy)


def blamed(head, values):
    return head.most_unusual(values, head(values).argmax(1))


def test_the_mixture_scores_as_scipy_does():
    head = Mixture(4)
    head.fit(samples(VALUES))
    points = stats.zscore(VALUES.numpy(), ddof=1)
    parts = [
        weight + stats.multivariate_normal(mean, np.linalg.inv(root @ root.T)).logpdf(points)
        for weight, mean, root in zip(
            head.log_weights.numpy(), head.means.numpy(), head.precision_roots.numpy(), strict=True
        )
    ]
    assert np.allclose(head(VALUES)[:, 0], -special.logsumexp(parts, 0))


def test_the_mixture_finds_the_gap_between_two_clusters():
    offsets = torch.tensor([-10.0, 10.0]).repeat(300)[:, None]
    head = Mixture(2)
    values = torch.from_numpy(np.random.default_rng(0).normal(size=(600, 2))) + offsets
    head.fit(samples(values))
    between, inside = head(torch.tensor([[0.0, 0.0], [10.0, 10.0]]).double())[:, 0]
    assert between > inside + 20


def test_tails_are_put_on_one_scale():
    head = TailMaximum()
    head.fit(samples(VALUES))
    assert np.allclose(np.quantile(head(VALUES), [0.8, 0.98], axis=0), [[0] * 3, [1] * 3])
    assert blamed(head, torch.tensor([[1e-7, 1, 1e9]]).double()) == 0


def test_two_faint_signs_add_up_and_the_larger_is_blamed():
    (apart := TailMaximum()).fit(samples(VALUES))
    (summed := TailMaximum(sums=[["b", "c"]])).fit(samples(VALUES))
    assert np.allclose(np.quantile(summed(VALUES), [0.8, 0.98], axis=0), [[0] * 2, [1] * 2])
    faint = apart.zero + apart.unit * torch.tensor([[0.9, 0.6, 0.7]])
    assert apart(faint).max() < 1 < summed(faint).max()
    assert (blamed(apart, faint), blamed(summed, faint)) == (0, 2)


@pytest.mark.parametrize("kind", [Mixture, TailMaximum])
def test_a_constant_signal_stays_finite_and_still_counts(kind):
    values, head = VALUES * torch.tensor([1, 0, 1]), kind()
    head.fit(samples(values))
    assert head(values).isfinite().all()
    assert head(values + torch.tensor([0, 50, 0])).amax(1).min() > head(values).max()


@pytest.mark.parametrize(
    ("kind", "oracle"),
    [(Logistic, LogisticRegression()), (LinearSvm, LinearSVC()), (KernelSvm, SVC())],
)
def test_supervised_heads_match_scikit_learn(kind, oracle):
    clean, attacked, head = VALUES[:300], 1.5 * VALUES[300:], kind()
    head.fit(samples(clean, attacked))
    points = ((torch.cat([clean, attacked]) - clean.mean(0)) / clean.std(0)).numpy()
    expected = oracle.fit(points, [0] * 300 + [1] * 300).decision_function(points)
    assert np.allclose(head(torch.cat([clean, attacked]))[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_a_column_that_is_flat_in_its_tail_does_not_magnify_rounding(seed):
    values = torch.randn(1000, 2, generator=torch.Generator().manual_seed(seed)).double()
    (head := TailMaximum(noise_tolerant=["a"])).fit(samples(values, noisy=values + 9))
    (scale := AlarmScale()).shares = torch.tensor([0.17, 0.83])
    scale.fit(head(values), 0.1)
    assert torch.allclose(scale(head(values)), scale(head(values + 1e-7)), atol=1e-5)
    assert scale(head(values))[:, 0].max() <= -1 + 1e-9
