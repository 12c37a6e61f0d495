import numpy as np
import pytest
import torch
from helpers import Wrapped, colour_net, measured, smooth_images
from scipy import special, stats
from scipy.spatial import distance
from sklearn import neighbors
from sklearn.decomposition import PCA
from torch import nn

from meetsafe.detection.signals.class_mixtures import ClassMixtures
from meetsafe.detection.signals.extremes import Extremes
from meetsafe.detection.signals.kernel_density import KernelDensity
from meetsafe.detection.signals.lof import OutlierFactor
from meetsafe.detection.signals.mahalanobis import Mahalanobis
from meetsafe.detection.signals.uncertainty import Uncertainty
from meetsafe.ops.neighbours import intrinsic_dimension

# Before the ReLU, so that no two images tie.
LAYER = "blocks.3.2"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def units_of(signal, model, images):
    units = model.blocks[3][:3](model.blocks[:3](images)).flatten(1)[:, signal.chosen]
    return ((units - signal.centre) / signal.spread).numpy()


def test_lof_matches_scikit_learn(model, clean, fresh):
    found = measured(signal := OutlierFactor(bags=1, layer=LAYER), model, clean[:300], fresh[:40])
    oracle = neighbors.LocalOutlierFactor(8, novelty=True).fit(units_of(signal, model, clean[:300]))
    assert np.allclose(
        found[:, 0], -oracle.score_samples(units_of(signal, model, fresh[:40])), 1e-4
    )


@pytest.mark.parametrize("dimension", [2, 5])
def test_lid_finds_the_dimension_of_a_ball(dimension):
    draws = np.random.default_rng(0)
    points = draws.normal(size=(20_000, dimension))
    points *= draws.random((20_000, 1)) ** (1 / dimension) / np.linalg.norm(points, axis=1)[:, None]
    found = intrinsic_dimension(torch.tensor(points[:50] / 3), torch.tensor(points[50:]), 200)
    assert found.mean() == pytest.approx(dimension, rel=0.05)


def test_kernel_density_matches_scikit_learn(model, clean, fresh):
    found = measured(signal := KernelDensity(LAYER), model, clean[:500], fresh[:20])
    references, classes = units_of(signal, model, clean[:500]), model(clean[:500]).argmax(1)
    bandwidth = float(signal.bandwidth)
    assert 0.25 < bandwidth < 3
    for value, point, label in zip(
        found, units_of(signal, model, fresh[:20]), model(fresh[:20]).argmax(1), strict=True
    ):
        oracle = neighbors.KernelDensity(bandwidth=bandwidth / 2**0.5, leaf_size=500)
        expected = oracle.fit(references[classes == label]).score_samples([point])[0]
        assert -value == pytest.approx(expected + 5 * np.log(np.pi * bandwidth**2), abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_uncertainty_matches_real_dropout_passes(model, clean, sign):
    net, images = Wrapped(model, lambda z: sign * z), clean[:10]
    found = measured(signal := Uncertainty(), net, clean[:50], images)
    features = model.blocks(images).flatten(1)
    passes = torch.stack(
        [(sign * model.head(features * (1 + c))).softmax(1) for c in signal.changes]
    )
    expected = passes.square().sum(2).mean(0) - passes.mean(0).square().sum(1)
    assert (signal.changes == -1).double().mean() == pytest.approx(0.5, abs=0.02)
    assert torch.allclose(found[:, 0].float(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "net", [colour_net(classes=1), nn.Sequential(nn.Conv2d(3, 3, 16), nn.Flatten())]
)
def test_uncertainty_works_on_other_heads(net):
    assert (measured(Uncertainty(), net, smooth_images(30), smooth_images(5)) > 0).all()


def test_mahalanobis_matches_scipy(model, clean, fresh):
    logits = model(clean).double().numpy()
    means = np.stack([logits[logits.argmax(1) == index].mean(0) for index in range(10)])
    precision = np.linalg.inv(np.cov((logits - means[logits.argmax(1)]).T, bias=True))
    expected = distance.cdist(model(fresh[:30]), means, "mahalanobis", VI=precision).min(1) ** 2
    assert np.allclose(measured(Mahalanobis(), model, clean, fresh[:30])[:, 0], expected, 1e-3)


def test_class_mixtures_score_under_the_predicted_class(model, clean, fresh):
    found = measured(signal := ClassMixtures(1, layer=LAYER), model, clean, fresh[:300])
    references, classes = units_of(signal, model, clean), model(clean).argmax(1)
    queries, labels = units_of(signal, model, fresh[:300]), model(fresh[:300]).argmax(1)
    for index in range(10):
        own = references[classes == index]
        held_out, own = np.split(own, [round(len(own) / 4)])
        oracle = stats.multivariate_normal(
            own.mean(0), np.cov(own.T, bias=True) + 1e-3 * np.eye(10)
        )
        expected = -oracle.logpdf(queries[labels == index]) - np.quantile(
            -oracle.logpdf(held_out), 0.9
        )
        assert np.allclose(found[labels == index, 0], expected, atol=1e-2)


def test_padding_adds_no_weight_to_a_small_classs_mixture(model, clean):
    measured(signal := ClassMixtures(layer=LAYER), model, clean[:500], clean[:1])
    assert signal.log_weights.isinf().any()
    assert np.allclose(special.logsumexp(signal.log_weights, 1), 0)


def test_extremes_match_scikit_learn(model, clean, fresh):
    def positions(images):
        return model.blocks[:3](images).flatten(2).mT.double().numpy()

    found = measured(Extremes("blocks.2"), model, clean[:200], fresh[:10]).view(10, 2, -1)
    oracle = PCA(found.shape[2], whiten=True).fit(positions(clean[:200]).reshape(-1, 64))
    coefficients = np.stack([oracle.transform(image)[:, ::-1] for image in positions(fresh[:10])])
    expected = np.abs(np.stack([coefficients.min(1), coefficients.max(1)], 1))
    # A component's sign is arbitrary, and swaps its least and greatest values.
    assert np.allclose(found.abs().sort(1).values, np.sort(expected, 1), atol=1e-3)
