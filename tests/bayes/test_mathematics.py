import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import distributions as D
from torch.nn import functional as F

from meetsafe.bayes import BayesianConv2d, BayesianLinear, sample
from meetsafe.bayes.flows import Flow
from meetsafe.bayes.priors import PRIORS

means, deviations = st.floats(-3, 3), st.floats(0.01, 1.5)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def shaken(module, by=0.3):
    """Away from the start, where a flow does little and hides its faults."""
    for weight in module.parameters():
        weight.data += by * torch.randn_like(weight)
    return module.requires_grad_(False)


@given(means, deviations)
def test_closed_forms_match_torch(mean, deviation):
    normal = D.Normal(*torch.tensor([mean, deviation], dtype=torch.float64))
    zero, one = torch.tensor([0.0, 1.0], dtype=torch.float64)
    for name, prior in [("gaussian", D.Normal(zero, one)), ("gumbel", D.Gumbel(zero, one))]:
        found = PRIORS[name](normal.loc, normal.scale)
        assert float(found) == pytest.approx(float(D.kl_divergence(normal, prior)), abs=1e-9)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (2.5, 0.1), (-0.4, 0.5)])
def test_the_cauchy_estimate_is_unbiased(mean, deviation):
    q = stats.norm(mean, deviation)
    exact = integrate.quad(
        lambda w: q.pdf(w) * (q.logpdf(w) - stats.cauchy.logpdf(w)), *q.interval(1 - 1e-10)
    )[0]
    draws = PRIORS["cauchy"](*(torch.full((200_000,), float(v)) for v in (mean, deviation)))
    assert float(draws.mean()) == pytest.approx(exact, abs=0.005)


def test_a_layers_kl_is_a_sum_and_its_biases_stay_gaussian():
    layer = shaken(BayesianLinear(3, 2, prior="gumbel", spread=0.1))
    weight, bias = (F.softplus(rho) for rho in layer.posterior.parameters())
    expected = D.kl_divergence(D.Normal(layer.weight, weight), D.Gumbel(0, 1)).sum()
    expected += D.kl_divergence(D.Normal(layer.bias, bias), D.Normal(0, 1)).sum()
    assert float(layer.kl()) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("length", [1, 2, 7])
def test_the_flows_log_determinant_is_its_jacobians(length):
    flow, point = shaken(Flow(length, 5).double(), 1), torch.randn(length, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(lambda z: flow.transform(z)[0], point)
    assert float(flow.transform(point)[1]) == pytest.approx(float(jacobian.slogdet()[1]))
    assert (flow.transform(point)[0] != point).all()


def test_the_flows_density_integrates_to_one():
    posterior = shaken(BayesianLinear(2, 1, posterior="mnf").posterior)
    scales, log_density = posterior.scales_and_log_densities(200_000)
    centre, spread = scales.mean(0), scales.std(0)
    other = D.Normal(centre, spread / 2).log_prob(scales).sum(1)
    assert float((other - log_density).exp().mean()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("posterior", ["mean-field", "mnf"])
@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_outputs_have_the_moments_of_explicitly_drawn_weights(kind, posterior):
    options = {"posterior": posterior, "spread": 0.4}
    if kind == "dense":
        layer, image, apply = BayesianLinear(5, 3, **options), torch.randn(1, 5), F.linear
    else:
        layer, image, apply = BayesianConv2d(2, 3, 2, **options), torch.randn(1, 2, 3, 3), F.conv2d
    own, count = shaken(layer, 0.1).posterior, 4000
    weight, bias = (F.softplus(rho).clamp(max=own.cap) for rho in (own.weight_rho, own.bias_rho))
    explicit = []
    for z in own.scales(count) if posterior == "mnf" else torch.ones(count, 1):
        mean = layer.weight * (z if kind == "dense" else z.view(-1, 1, 1, 1))
        offset = layer.bias * (1 if kind == "dense" else z)
        explicit.append(apply(image, torch.normal(mean, weight), torch.normal(offset, bias)))
    if (kind, posterior) == ("conv", "mean-field"):
        found = torch.cat([layer(image) for _ in range(count)])
    else:
        found = layer(image.expand(count, *image.shape[1:]))
    spread, centre = torch.std_mean(torch.cat(explicit), 0)
    assert ((found.mean(0) - centre).abs() < 0.1 * spread).all()
    assert torch.allclose(found.std(0), spread, rtol=0.08)


def test_passes_that_share_one_long_draw_are_exact_and_uncorrelated():
    layer = BayesianConv2d(32, 16, 3, bias=False, spread=0.5).requires_grad_(False)
    image = torch.ones(1, 32, 3, 3)
    deviation = float(layer.posterior.deviations()[0].norm())
    # The sum of all weights is where overlapping windows would show most.
    sums = torch.stack([sample(layer, image, 4).sum((1, 2, 3, 4)) for _ in range(1500)])
    assert stats.kstest((sums[:, 3] - layer.weight.sum()) / deviation, "norm").pvalue > 0.01
    assert torch.allclose(sums.T.corrcoef(), torch.eye(4), atol=0.09)


def test_with_z_at_one_a_flow_layer_is_mean_field():
    layer = BayesianLinear(4, 3, posterior="mnf", spread=0.2).requires_grad_(False)
    layer.posterior.scale_rho.fill_(-30)
    rows = torch.randn(1, 4)
    found, (weight, bias) = layer.passes(rows, 50_000), layer.posterior.deviations()
    assert torch.allclose(found.mean(0), F.linear(rows, layer.weight, layer.bias), atol=0.003)
    assert torch.allclose(found.var(0), F.linear(rows**2, weight**2, bias**2), rtol=0.03)


def test_the_bound_is_above_the_integrated_kl_and_can_be_made_tight():
    layer = BayesianLinear(1, 1, bias=False, posterior="mnf", spread=0.5)
    layer.weight.data.fill_(0.8)
    layer.posterior.weight_rho.data.fill_(0)
    scales = layer.posterior.scales(4000).detach().numpy()
    grid = np.linspace(-6, 7, 1000)
    density = stats.norm.pdf(grid, 0.8 * scales, math.log(2)).mean(0)
    exact = np.trapezoid(density * (np.log(density) - stats.norm.logpdf(grid)), grid)

    def gap():
        with torch.no_grad():
            return float(torch.stack([layer.kl() for _ in range(600)]).mean()) - exact

    loose = gap()
    optimiser = torch.optim.Adam(layer.posterior.auxiliary_flow.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        layer.kl().backward()
        optimiser.step()
    assert -0.05 < gap() < loose / 2
