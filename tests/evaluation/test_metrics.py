import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from meetsafe.evaluation.metrics import auroc, rate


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
