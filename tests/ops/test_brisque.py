import numpy as np
import pytest
import torch
from helpers import smooth_images
from piq.brisque import _natural_scene_statistics
from piq.functional import imresize
from scipy.stats import gennorm

from meetsafe.ops.brisque import brisque_features, shape_for


def textured(channels, size):
    noise = torch.randn(4, channels, *size, generator=torch.Generator().manual_seed(0))
    return (smooth_images(4, channels, size) + 0.03 * noise).clamp(0, 1).double()


@pytest.mark.parametrize("size", [(32, 32), (45, 28)])
def test_features_match_piq(size):
    images = textured(1, size)
    scales = 255 * images, imresize(255 * images, sizes=(size[0] // 2, size[1] // 2))
    expected = torch.cat([_natural_scene_statistics(scale) for scale in scales], 1)
    assert torch.allclose(brisque_features(images), expected, atol=6e-4)


@pytest.mark.parametrize("shape", [0.5, 1, 2, 4])
def test_a_known_shape_is_recovered(shape):
    samples = gennorm(shape).rvs(400_000, random_state=0)
    ratio = torch.tensor(np.abs(samples).mean() ** 2 / np.square(samples).mean())
    assert shape_for(ratio[None])[0] == pytest.approx(shape, rel=0.03)


def test_colour_gradients_match_finite_differences():
    images = textured(3, (16, 16)).requires_grad_()
    direction, step = torch.randn(images.shape, generator=torch.Generator().manual_seed(1)), 1e-5
    gradient = torch.autograd.grad(brisque_features(images).sum(), images)[0]
    ahead, behind = (brisque_features(images + s * direction).sum(1) for s in (step, -step))
    expected, found = (ahead - behind) / (2 * step), (gradient * direction).sum((1, 2, 3))
    # A product that changes sign makes a count jump, which spoils an image now and then.
    assert torch.isclose(found, expected, rtol=0.02, atol=0.2).sum() >= 3


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_flat_images_have_finite_features_and_gradients(level):
    images = torch.full((1, 3, 20, 20), level, requires_grad=True)
    features = brisque_features(images)
    assert features.isfinite().all()
    assert torch.autograd.grad(features.sum(), images)[0].isfinite().all()
