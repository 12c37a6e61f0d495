from dataclasses import replace

import foolbox
import pytest
import torch
from helpers import Wrapped, fit, linear_net, scorer_of
from hypothesis import given
from hypothesis import strategies as st

import meetsafe
from meetsafe.attacks import cw
from meetsafe.attacks.apgd import checkpoints
from meetsafe.attacks.shadow import colour_mean, dissimilarity, total_variation
from meetsafe.ops.colour import ciede2000_squared, rgb_to_lab
from meetsafe.ops.margins import margin

SHAPE = (3, 8, 8)


@pytest.fixture(scope="module")
def linear():
    """A linear model, and images far enough from black and white that no attack is clipped."""
    net = linear_net(SHAPE, 5)
    images = (
        torch.rand(40, *SHAPE, generator=torch.Generator().manual_seed(1)) * 100 + 78
    ).round() / 255
    return net, images, net(images).argmax(1)


def least_change(net, images, labels, norm="l2"):
    logits, weights = net(images).detach(), net[1].weight.detach()
    gaps = logits.gather(1, labels[:, None]) - logits
    slopes = (weights[labels][:, None] - weights).norm(1 if norm == "linf" else 2, 2)
    return (gaps / slopes).nan_to_num(torch.inf).amin(1)


def test_fgsm_takes_the_closed_form_step(linear):
    net, images = linear_net(SHAPE, 2), linear[1]
    labels, weights = net(images).argmax(1), net[1].weight.detach()
    expected = images + 4 / 255 * (weights[1 - labels] - weights[labels]).sign().view_as(images)
    found = meetsafe.attack(net, images, labels, "fgsm", eps="4/255").images
    assert torch.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "options", "peer"),
    [
        ("fgsm", {}, foolbox.attacks.FGSM()),
        (
            "pgd",
            {"steps": 4, "step_size": 0.25, "random_start": False, "momentum": 0},
            foolbox.attacks.LinfPGD(steps=4, rel_stepsize=0.25, random_start=False),
        ),
    ],
)
def test_steps_match_foolbox(linear, method, options, peer):
    net, images, labels = linear
    soft = Wrapped(net, lambda z: z / 4).eval()
    expected = peer(foolbox.PyTorchModel(soft, (0, 1), "cpu"), images, labels, epsilons=8 / 255)[1]
    found = meetsafe.attack(soft, images, labels, method, eps="8/255", **options).images
    assert ((found - expected).abs() < 1e-6).double().mean() > 0.999


@pytest.mark.parametrize("method", ["pgd", "apgd", "adaptive"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_attacks_succeed_just_where_a_success_exists(linear, method, norm):
    net, images = linear_net(SHAPE, 2), linear[1]
    labels = net(images).argmax(1)
    needed = least_change(net, images, labels, norm)
    eps = float(needed.quantile(0.5))
    result = meetsafe.attack(
        net, images, labels, method, norm=norm, eps=eps, quantise=False, steps=200
    )
    clear = (needed / result.budget.eps - 1).abs() > 0.03
    assert torch.equal(result.success[clear], (needed < result.budget.eps)[clear])


@pytest.mark.parametrize(
    ("method", "norm", "overshoot"),
    [("ddn", "l2", 1), ("cw", "l2", 1), ("deepfool", "l2", 1.02), ("deepfool", "linf", 1.02)],
)
def test_least_norm_attacks_reach_the_closed_form(linear, method, norm, overshoot):
    result = meetsafe.attack(*linear, method, norm=norm, quantise=False)
    ratios = result.distance / least_change(*linear, norm) / overshoot
    assert result.success.all()
    assert 0.999 < ratios.min() <= ratios.max() < 1.02


def test_shared_passes_find_changes_as_small_as_separate_ones(model, correct, monkeypatch):
    def attacked(most):
        monkeypatch.setattr(cw, "MOST_STEPS_A_PASS", most)
        return meetsafe.attack(model, correct[0][:12], correct[1][:12], "cw", **options)

    options = {"steps": 200, "rounds": 3, "weight": 1.0, "quantise": False}
    shared, separate = attacked(4), attacked(1)
    assert shared.success.all()
    assert not torch.equal(shared.images, separate.images)
    assert shared.distance.mean() < 1.03 * separate.distance.mean()


def test_a_confident_attack_clears_its_margin(linear):
    net, _, labels = linear
    result = meetsafe.attack(*linear, "cw", confidence=5, steps=100, rounds=3, weight=0.1)
    assert margin(net(result.images), labels).max() < -5


@given(st.floats(-1e3, 1e3), st.floats(-1e3, 1e3), st.floats(0, 1e3))
def test_equation_8_never_falls_as_the_score_grows(threshold, score, more):
    scores = torch.tensor([score, score + more], dtype=torch.float64)
    low, high = cw.detector_hinge(scores - threshold, threshold, 0.05)
    assert low <= high
    if threshold > 1e-3:
        assert low == pytest.approx(max(0, score / threshold - 1 + 0.05), abs=1e-6)


def test_equation_8_with_no_alarm_is_plain_carlini_wagner(model, clean, correct):
    guard, options = (
        fit(model, clean[:100]),
        {"steps": 30, "rounds": 2, "weight": 1.0, "exact": True},
    )
    scorer_of(guard).calibration = replace(
        scorer_of(guard).calibration, scores=scorer_of(guard).calibration.scores + 1e6
    )
    on_guard, bare = (
        meetsafe.attack(t, correct[0][:8], correct[1][:8], "cw", **options) for t in (guard, model)
    )
    assert bare.success.any()
    assert torch.equal(on_guard.images, bare.images)


def test_apgd_reviews_its_stride_where_the_paper_does():
    assert checkpoints(100)[:8] == [22, 41, 57, 70, 80, 87, 93, 99]


def test_shadow_penalties_by_hand():
    flat, ramp = torch.full((1, 3, 2, 2), -0.5), torch.tensor([[0.0, 1], [2, 3]]).expand(1, 3, 2, 2)
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 2, 2)
    assert (total_variation(flat), total_variation(ramp)) == (0, 30)
    assert colour_mean(flat) == 0.75
    assert (dissimilarity(ramp), dissimilarity(ramp[:, :1]), dissimilarity(red)) == (0, 0, 4)


def test_perc_al_is_less_visible_than_the_least_l2_change(linear):
    def visibility(method, **options):
        result = meetsafe.attack(*linear, method, quantise=False, **options)
        assert result.success.all()
        return (
            ciede2000_squared(rgb_to_lab(linear[1]), rgb_to_lab(result.images)).sum((1, 2)).median()
        )

    assert visibility("perc-al", steps=300) < 0.8 * visibility("ddn")


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_square_needs_no_gradients(linear, norm):
    net, images, labels = linear
    eps = round(float(least_change(*linear, norm).max()) * 2 * 255 + 1) / 255
    blind = Wrapped(net, torch.Tensor.detach)
    result = meetsafe.attack(blind, images, labels, "square", norm=norm, eps=eps, steps=1000)
    assert result.success.double().mean() > 0.9


def test_huge_logits_do_not_hide_the_gradient(model, correct):
    sharp = Wrapped(model, lambda z: 1e4 * z)
    assert (
        meetsafe.attack(sharp, *correct, "pgd", eps="25/255", steps=10).success.double().mean()
        > 0.95
    )
