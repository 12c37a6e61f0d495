import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve

from meetsafe.auditing.metrics import auroc
from meetsafe.auditing.reliability import reliability
from meetsafe.ops.rates import rate


@given(st.lists(st.booleans(), min_size=1, max_size=300))
def test_rates_match_scipys_exact_interval(hits):
    found, expected = rate(torch.tensor(hits)), stats.binomtest(sum(hits), len(hits))
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected.proportion_ci()))


def test_a_rate_with_no_cases_is_null():
    assert rate(torch.zeros(0))["value"] is None
    assert auroc(torch.ones(3), torch.zeros(0))["value"] is None


def test_auroc_counts_pairs_and_keeps_an_interval_at_one():
    assert auroc(torch.tensor([0.0, 1, 2]), torch.tensor([1.0, 3]))["value"] == pytest.approx(
        4.5 / 6
    )
    assert 0.7 < auroc(torch.zeros(20), torch.ones(20))["low"] < 0.95


def test_the_auroc_interval_covers_the_truth():
    draws, truth = np.random.default_rng(0).normal(size=(300, 2, 50)), stats.norm.cdf(1.5 / 2**0.5)
    found = [auroc(torch.tensor(clean), torch.tensor(attacked + 1.5)) for clean, attacked in draws]
    assert 0.92 < np.mean([area["low"] <= truth <= area["high"] for area in found]) < 0.995


def test_calibration_errors_by_hand():
    shares = torch.tensor([[0.5, 0.5], [0.9, 0.1], [0.1, 0.9], [1.0, 0.0]])
    found = reliability(shares.log(), torch.tensor([False, True, False, True]))
    entropy = stats.entropy([0.9, 0.1], base=2)
    assert found["ece"]["error"] == pytest.approx((0.5 + 2 * 0.4 + 0) / 4)
    assert found["uce"]["error"] == pytest.approx((0 + 2 * (0.5 - entropy) + 0) / 4, abs=1e-6)


def test_a_calibrated_model_has_little_error_and_scikit_learns_bins():
    draws = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(20_000, 5, generator=draws, dtype=torch.float64)
    correct = logits.argmax(1) == torch.multinomial(logits.softmax(1), 1, generator=draws)[:, 0]
    found = reliability(logits, correct)["ece"]
    curve = calibration_curve(correct, logits.softmax(1).amax(1), n_bins=15)
    assert np.allclose([[b[k] for b in found["bins"]] for k in ("observed", "claimed")], curve)
    assert found["error"] < 0.01 < 0.1 < reliability(3 * logits, correct)["ece"]["error"]
