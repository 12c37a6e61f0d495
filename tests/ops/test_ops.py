from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from skimage import color
from sklearn.decomposition import PCA
from sklearn.neighbors import LocalOutlierFactor

from meetsafe.ops.colour import ciede2000_squared, rgb_to_lab
from meetsafe.ops.conformal import alarm_ranks, images_needed, p_values, rate_interval
from meetsafe.ops.margins import margin
from meetsafe.ops.neighbours import k_distances, mean_reachability, nearest
from meetsafe.ops.principal import patches, principal_directions
from meetsafe.ops.squeezers import median_2x2, reduce_bits
from meetsafe.ops.utility import best_units, layer_utility, unit_utility

seeds = st.integers(0, 10_000)


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@given(seeds, st.integers(1, 9), st.integers(1, 9))
def test_median_matches_scipy(seed, height, width):
    images = normal(seed, 2, 3, height, width).round(decimals=1)
    expected = ndimage.median_filter(images.numpy(), size=(1, 1, 2, 2), mode="reflect")
    assert np.array_equal(median_2x2(images).numpy(), expected)


@pytest.mark.parametrize("bits", [1, 5, 8])
def test_bit_reduction_rounds_as_numpy_and_lets_gradients_through(bits):
    images = normal(0, 50).sigmoid().requires_grad_()
    reduced, top = reduce_bits(images, bits), 2**bits - 1
    assert np.array_equal(reduced.detach(), np.round(images.detach().numpy() * top) / top)
    assert torch.autograd.grad(reduced.sum(), images)[0].eq(1).all()


@given(seeds, st.integers(1, 12), st.integers(0, 400))
def test_nearest_matches_a_full_sort(seed, k, extra):
    queries, references = normal(seed, 140, 5), normal(seed + 1, k + extra, 5)
    expected = torch.cdist(queries, references).sort(1)
    distances, rows = nearest(queries, references, k)
    assert torch.allclose(distances, expected.values[:, :k])
    assert torch.equal(rows, expected.indices[:, :k])


def test_reachability_gives_scikit_learns_outlier_factor():
    references, queries = normal(0, 300, 6), 1.5 * normal(1, 40, 6)
    oracle = LocalOutlierFactor(n_neighbors=8, novelty=True).fit(references)
    k_distance = k_distances(references, 8)
    distances, rows = (part[:, 1:] for part in nearest(references, references, 9))
    densities = 1 / torch.maximum(distances, k_distance[rows]).mean(1)
    neighbours = nearest(queries, references, 8)[1]
    factor = densities[neighbours].mean(1) * mean_reachability(queries, references, k_distance, 8)
    assert np.allclose(factor, -oracle.score_samples(queries))


def test_utilities_by_hand():
    clean = torch.tensor([[0.0, 1, 5], [2, 2, 5], [4, 3, 5]])
    attacked = clean + torch.tensor([[1.0, 3, 1], [-1, 3, 1], [1, -3, 1]])
    assert unit_utility(clean, attacked).tolist() == pytest.approx([0.5, 3, np.nan], nan_ok=True)
    assert best_units(clean, attacked, 10).tolist() == [1, 0]
    assert layer_utility(torch.tensor([3.0, 4]), torch.tensor([3.0, 6])) == pytest.approx(0.4)


@given(seeds, st.integers(0, 29), st.sampled_from([1e-12, 1.0, 1e12]))
def test_a_planted_sensitive_unit_ranks_first_at_any_scale(seed, unit, scale):
    clean, change = normal(seed, 100, 30), 0.1 * normal(seed + 1, 100, 30)
    change[:, unit] += 1
    assert best_units(scale * clean, scale * (clean + change), 3)[0] == unit


def test_streamed_whitening_matches_scikit_learn():
    samples = normal(0, 500, 7) @ normal(1, 7, 7) + 3
    found = principal_directions(samples.split(64))
    expected = PCA(whiten=True).fit_transform(samples.numpy())[:, ::-1]
    assert np.allclose(((samples - found.mean) @ found.whitener.T).abs(), np.abs(expected))


def test_directions_without_variance_are_dropped():
    samples = normal(0, 100, 3) @ normal(1, 3, 8)
    assert len(principal_directions([samples]).directions) == 3


def test_patches_are_laid_out_as_a_convolution_reads_them():
    images, kernel = normal(0, 2, 3, 9, 8), normal(1, 1, 3, 4, 2)
    expected = torch.conv2d(images, kernel, stride=(3, 2)).flatten()
    assert torch.allclose(patches(images, (4, 2), (3, 2)) @ kernel.flatten(), expected)


def test_margin_by_hand():
    logits = torch.tensor([[1.0, 4, 2], [1, 4, 2]])
    assert margin(logits, torch.tensor([1, 0])).tolist() == [2, -3]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(-1, 10))
def test_p_values_count_ties_against_flagging(clean, score):
    found = p_values(torch.tensor([float(score)]), torch.tensor(sorted(clean)).float())
    assert found.item() == (1 + sum(c >= score for c in clean)) / (len(clean) + 1)


@given(st.integers(1, 999), st.integers(1, 3000))
def test_ranks_agree_with_exact_fractions(thousandths, count):
    rate = thousandths / 1000
    assert alarm_ranks(rate, count) == int(Fraction(thousandths, 1000) * (count + 1))
    needed = images_needed(rate)
    assert alarm_ranks(rate, needed) >= 1
    assert needed == 1 or alarm_ranks(rate, needed - 1) == 0


def test_the_interval_covers_the_true_rate_95_times_in_100():
    thresholds = np.sort(np.random.default_rng(0).normal(size=(4000, 199)))[:, -10]
    true_rates, (low, high) = stats.norm.sf(thresholds), rate_interval(0.05, 199)
    assert np.mean((low <= true_rates) & (true_rates <= high)) == pytest.approx(0.95, abs=0.012)


@given(seeds, st.sampled_from([0.02, 1.0]))
def test_colour_difference_matches_scikit_image(seed, spread):
    first = (2 * normal(seed, 200, 3)).sigmoid()
    second = (first + spread * normal(seed + 1, 200, 3)).clamp(0, 1)
    assert np.allclose(rgb_to_lab(second), color.rgb2lab(second.numpy()), atol=1e-6)
    expected = color.deltaE_ciede2000(color.rgb2lab(first.numpy()), color.rgb2lab(second.numpy()))
    found = ciede2000_squared(rgb_to_lab(first), rgb_to_lab(second)).sqrt()
    assert np.allclose(found, expected, atol=2e-3)


def test_colour_difference_has_finite_gradients_at_grey_and_at_no_change():
    colours = torch.tensor([[0.0, 0, 0], [1, 1, 1], [0.5, 0.5, 0.5], [1, 0, 0]], requires_grad=True)
    difference = ciede2000_squared(rgb_to_lab(colours.detach()), rgb_to_lab(colours))
    assert difference.max() == 0
    assert torch.autograd.grad(difference.sum(), colours)[0].isfinite().all()
