import pytest
import torch
from helpers import on_grid
from hypothesis import given
from hypothesis import strategies as st

from meetsafe import MeetSafeWarning
from meetsafe.attacks.budget import Budget


@pytest.mark.parametrize("eps", ["8/255", " 8 / 255 ", 0.031, "0.0314", 8 / 255])
def test_budgets_near_a_grey_level_mean_that_level(eps):
    budget = Budget.parse("linf", eps)
    assert (budget.eps, str(budget)) == (8 / 255, "l-infinity 8/255")


def test_other_budgets_round_down_and_say_so():
    with pytest.warns(MeetSafeWarning, match="down to l-infinity 25/255"):
        assert Budget.parse("linf", 0.1).eps == 25 / 255
    assert Budget.parse("linf", 0.1, quantised=False).eps == 0.1


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_budget_under_one_grey_level_draws_a_warning(norm):
    with pytest.warns(MeetSafeWarning, match="under one grey level"):
        Budget.parse(norm, 0.002)


@pytest.mark.parametrize(
    ("norm", "eps", "message"),
    [
        ("linf", 8, "write 8/255"),
        ("l1", 1, "norm must"),
        *(("l2", e, "eps must") for e in (-1, "1/0", "x", "nan")),
    ],
)
def test_bad_budgets_are_refused(norm, eps, message):
    with pytest.raises(ValueError, match=message):
        Budget.parse(norm, eps)


@given(st.integers(0, 999), st.sampled_from(["linf", "l2"]), st.floats(0, 0.9), st.booleans())
def test_admitted_images_are_valid_whatever_a_search_returns(seed, norm, eps, start_on_grid):
    generator, budget = torch.Generator().manual_seed(seed), Budget(norm, eps).on_grid()
    clean = torch.rand(4, 3, 6, 6, generator=generator)
    clean = budget.rounded(clean) if start_on_grid else clean
    wild = clean + torch.randn(clean.shape, generator=generator) * torch.rand(
        1, generator=generator
    )
    wild[0, 0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    for images in (budget.admit(wild, clean), budget.filled(wild, clean)):
        assert 0 <= images.min() <= images.max() <= 1
        lengths = (images - clean).double().flatten(1).norm(torch.inf if norm == "linf" else 2, 1)
        assert lengths.max() <= eps + 1e-5
        assert all(on_grid(i) or torch.equal(i, c) for i, c in zip(images, clean, strict=True))


def test_a_change_spread_under_half_a_grey_level_is_not_lost_to_rounding():
    clean, budget = torch.full((1, 3, 64, 64), 128 / 255), Budget("l2", 0.1)
    spread = budget.project(clean + 1, clean)
    assert budget.distance(budget.filled(spread, clean), clean) > 0.09
