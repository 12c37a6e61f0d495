import foolbox
import pytest
import torch
from helpers import Wrapped, linear_net

import meetsafe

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
            {"steps": 4, "step_size": 0.25, "random_start": False},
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


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_pgd_succeeds_just_where_a_success_exists(linear, norm):
    net, images = linear_net(SHAPE, 2), linear[1]
    labels = net(images).argmax(1)
    needed = least_change(net, images, labels, norm)
    eps = float(needed.quantile(0.5))
    result = meetsafe.attack(
        net, images, labels, "pgd", norm=norm, eps=eps, quantise=False, steps=200
    )
    clear = (needed / result.budget.eps - 1).abs() > 0.03
    assert torch.equal(result.success[clear], (needed < result.budget.eps)[clear])


@pytest.mark.parametrize(("method", "norm"), [("ddn", "l2")])
def test_least_norm_attacks_reach_the_closed_form(linear, method, norm):
    result = meetsafe.attack(*linear, method, norm=norm, quantise=False)
    ratios = result.distance / least_change(*linear, norm)
    assert result.success.all()
    assert ratios.min() > 0.999
    assert ratios.median() < 1.04


def test_huge_logits_do_not_hide_the_gradient(model, correct):
    sharp = Wrapped(model, lambda z: 1e4 * z)
    assert (
        meetsafe.attack(sharp, *correct, "pgd", eps="25/255", steps=10).success.double().mean()
        > 0.95
    )
