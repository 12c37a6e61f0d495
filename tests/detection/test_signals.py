import numpy as np
import pytest
import torch
from helpers import (
    brighten,
    colour_net,
    fit,
    fitting_set,
    measured,
    picture,
    scorer_of,
    smooth_images,
)
from scipy import ndimage
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from torch import nn

from meetsafe.detection.signals.hidden_units import layer_utilities
from meetsafe.detection.signals.imprint import Imprint
from meetsafe.detection.signals.lrd import Reachability, draw_bags
from meetsafe.detection.signals.noise import Noise
from meetsafe.detection.signals.second_view import SecondView
from meetsafe.detection.signals.squeezing import Squeezing
from meetsafe.detection.signals.whitening import Whitening


@torch.no_grad()
def test_layer_utility_is_equation_5_and_picks_the_layer(model, clean):
    def utility(depth):
        before, after = (model.blocks[:depth](x).mean(0) for x in (clean, brighten(clean)))
        return float((after - before).norm() / before.norm())

    clean = clean[:300]
    expected = {f"blocks.{depth - 1}": utility(depth) for depth in range(1, 5)}
    assert layer_utilities(fitting_set(model, clean), list(expected)) == pytest.approx(
        expected, 1e-4
    )
    measured(signal := Reachability(), model, clean, clean[:1])
    assert signal.chosen_layer == max(expected, key=expected.get)


@torch.no_grad()
@pytest.mark.parametrize("bags", [1, 10])
def test_lrd_follows_its_definition(model, clean, fresh, bags):
    signal = Reachability(bags=bags, layer="blocks.2")
    found = measured(signal, model, clean[:200], fresh[:30])
    references, queries = (
        model.blocks[:3](x).flatten(1)[:, signal.chosen].double().numpy()
        for x in (clean[:200], fresh[:30])
    )
    scores = []
    for mask in signal.masks.numpy():
        ours, theirs = queries[:, mask], references[:, mask]
        variances = theirs.var(0, ddof=1)
        k_distance = np.sort(cdist(theirs, theirs, "seuclidean", V=variances))[:, 8]
        distances = cdist(ours, theirs, "seuclidean", V=variances)
        reach = np.maximum(distances, k_distance)
        scores.append(np.take_along_axis(reach, distances.argsort(1)[:, :8], 1).mean(1))
    assert signal.masks.shape == (bags, 10)
    assert np.allclose(found[:, 0], np.mean(scores, 0), atol=1e-4)


def test_bags_hold_half_to_all_but_one_of_the_features():
    sizes = draw_bags(10, 200, torch.Generator().manual_seed(0)).sum(1)
    assert set(sizes.tolist()) == {5, 6, 7, 8, 9}


@torch.no_grad()
def test_squeezing_follows_its_definition(model, clean):
    images = clean[:40]
    median = torch.from_numpy(ndimage.median_filter(images, size=(1, 1, 2, 2), mode="reflect"))
    changes = [
        (model(view).softmax(1) - model(images).softmax(1)).abs().sum(1)
        for view in (median, (images * 31).round() / 31)
    ]
    found = measured(Squeezing(), model, clean, images)
    assert torch.allclose(found[:, 0], torch.maximum(*changes), atol=1e-4)


def test_line_art_is_squeezed_to_one_bit(model, clean):
    measured(signal := Squeezing(), model, clean.round(), clean[:1])
    assert (signal.bits, signal.chosen_bits) == (0, 1)


def test_whitening_matches_scikit_learn():
    images = torch.rand(330, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    fitting, queries = images[:300], images[300:]
    oracle = PCA(whiten=True).fit(fitting.flatten(1).double().numpy())

    def lowest(batch):
        return oracle.transform(batch.flatten(1).double().numpy())[:, -40:]

    chosen = np.abs(lowest(brighten(fitting)) - lowest(fitting)).mean(0).argsort()[-10:]
    signal = Whitening(pool=40)
    found = measured(signal, colour_net(), fitting, queries)
    ours, theirs = signal._coordinates(queries).numpy(), lowest(queries)[:, chosen[::-1]]
    assert np.allclose(np.abs(ours), np.abs(theirs), atol=1e-4)
    assert np.allclose(found[:, 0], (theirs * np.sign(ours[0] * theirs[0])).var(1), atol=1e-4)


def test_literal_whitening_takes_the_leading_singular_vectors():
    images = torch.rand(250, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    measured(signal := Whitening(literal=True), colour_net(), images, images)
    leading = np.linalg.svd(images.flatten(1).double().numpy())[2][:10]
    assert np.allclose(signal.projection.abs().flip(0), np.abs(leading), atol=1e-6)


def test_photos_are_whitened_by_a_crop():
    images = smooth_images(60, size=(224, 224))
    guard = fit(colour_net(), images, detector="whitening")
    assert scorer_of(guard).detector.signals[0].centre.shape == (3, 19, 19)
    noisy = (images[:10] + torch.randn(10, 3, 224, 224).sign() * 4 / 255).clamp(0, 1)
    assert guard(noisy).flagged.all()


@pytest.mark.parametrize("channels", [1, 3])
def test_the_noise_floor_tracks_the_variance_of_added_noise(channels):
    images = 0.25 + smooth_images(200, channels, (32, 32)) / 2
    net = nn.Sequential(nn.Flatten(), nn.Linear(channels * 1024, 2))
    measured(signal := Noise(), net, images, images)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)) / 255
    weak, strong = (signal._floor_and_detail(images + k * noise)[:, 0].mean() for k in (4, 12))
    assert strong - weak == pytest.approx(np.log(9), abs=0.15)


def test_the_view_is_mirrored_only_if_predictions_survive_that(model, clean):
    class Symmetric(nn.Sequential):
        def forward(self, images):
            return self[0](images) + self[0](images.flip(3))

    for net, expected in [(model, "shift"), (Symmetric(model), "mirror-shift")]:
        measured(signal := SecondView(), net, clean, clean[:1])
        assert (signal.view, signal.chosen_view) == ("", expected)


def test_faint_marks_do_not_reach_the_second_view_of_line_art(model, clean):
    art, signal = clean.round(), SecondView()
    marked = (art - 0.1 * torch.rand_like(art)).abs()
    found = measured(signal, model, art, torch.cat([art[:50], marked[:50]]))[:, 0].view(2, 50)
    same_class = model(art[:50]).argmax(1) == model(marked[:50]).argmax(1)
    assert torch.allclose(*found[:, same_class], atol=1e-4)
    measured(signal, model, clean, clean[:1])
    assert not signal.contrast


class Striped(nn.Module):
    """Its gradient is the same pattern of stripes for every image."""

    def __init__(self):
        super().__init__()
        self.stripes = torch.tensor([1.0, 0, -1, 0]).repeat(6).expand(24, 24)

    def forward(self, images):
        along = (images * self.stripes).sum((1, 2, 3))
        return torch.stack([along, -along], 1)


def test_the_imprint_hears_the_models_gradient_where_the_noise_floor_does_not():
    noise = torch.randn(400, 1, 24, 24, generator=torch.Generator().manual_seed(0))
    clean = 0.5 + noise / 100
    both = torch.cat([clean[300:], clean[300:] + Striped().stripes / 255])

    def caught(signal):
        values = measured(signal, Striped(), clean[:300], both)[:, 0]
        return (values[100:] > values[:100].quantile(0.9)).double().mean()

    assert caught(Imprint()) > 0.8 > 0.3 > caught(Noise())


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy())])
def test_a_model_without_gradients_can_still_be_guarded(cut):
    net = colour_net()
    net.register_forward_pre_hook(lambda _, inputs: cut(inputs[0]))
    assert fit(net, smooth_images(80))(smooth_images(5, seed=1)).score.isfinite().all()


def test_dithering_is_not_noise_but_white_noise_is():
    images = 0.2 + 0.6 * smooth_images(40, size=(128, 128))
    dithered = [np.array(picture(image).convert("P").convert("RGB")) for image in images[30:]]
    signs = torch.randn(images[30:].shape, generator=torch.Generator().manual_seed(0)).sign()
    changed = [torch.tensor(np.stack(dithered)).permute(0, 3, 1, 2) / 255, images[30:] + signs / 64]
    values = measured(Noise(), colour_net(), images[:30], torch.cat([images[30:], *changed]))
    clean, with_dither, with_noise = values.view(3, 10)
    assert with_dither.max() < clean.max() + 0.5 < with_noise.min() - 2
