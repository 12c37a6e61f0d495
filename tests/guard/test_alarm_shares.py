"""The alarm rate goes to the alarms that catch something."""

import pytest
import torch
from helpers import Wrapped, fit, scorer_of
from hypothesis import given
from hypothesis import strategies as st

import meetsafe
from meetsafe.guard.alarm_shares import ShareSearch
from meetsafe.models import assets


def search(shifts, robust=(), seed=0):
    """Clean alarms are standard normal, and each attack shifts them by a row of `shifts`."""
    generator, shifts = torch.Generator().manual_seed(seed), torch.tensor(shifts).double()
    clean, *attacked = torch.randn(1 + len(shifts), 2000, shifts.shape[1], generator=generator)
    return ShareSearch(clean.double(), list(torch.stack(attacked) + shifts[:, None]), 0.1, robust)


@given(st.integers(0, 2), st.integers(0, 9))
def test_the_one_alarm_that_sees_an_attack_gets_most(seeing, seed):
    shares = search([[2.0 * (alarm == seeing) for alarm in range(3)]], seed=seed).best(range(3))
    assert sum(shares.values()) == pytest.approx(1)
    assert shares[seeing] > 0.8
    assert min(shares.values()) > 0


def test_the_harder_attack_gets_the_larger_share():
    shares = search([[1.5, 0], [0, 3]]).best(range(2))
    assert shares[0] > 2 * shares[1]


def test_shares_are_equal_where_every_alarm_catches_everything():
    assert list(search([[20, 20]]).best(range(2)).values()) == pytest.approx([0.5, 0.5])


def test_a_robust_sentinel_gets_most_only_if_that_costs_little():
    assert search([[2, 3]], robust=[1]).best([0])[1] == 0.93
    assert search([[2, 0]], robust=[1]).best([0])[1] <= 0.1


@pytest.mark.filterwarnings("ignore:the sentinel gives")
def test_a_weak_sentinel_leaves_the_guard_no_worse(guard, model, clean, correct):
    weak = Wrapped(assets.model(), lambda logits: (37 * logits).sin())
    with_it = fit(model, clean, sentinel=weak)
    assert float(scorer_of(with_it).sentinels[0].scale.shares) <= 0.1
    for method, eps in [("deepfool", None), ("diverse", "16/255"), ("fgsm", "4/255")]:
        result = meetsafe.attack(model, *correct, method, eps=eps)
        before, after = (
            float(each(result.images[result.success]).flagged.double().mean())
            for each in (guard, with_it)
        )
        assert after > before - 0.05
