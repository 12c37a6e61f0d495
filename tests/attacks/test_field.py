"""The field attacks and channels, against closed forms, SciPy and Pillow."""

import colorsys
import io

import numpy as np
import pytest
import torch
from helpers import Wrapped, linear_net, on_grid, write_folder
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import meetsafe
from meetsafe.api.attacking import campaign
from meetsafe.attacks.registry import ATTACKS
from meetsafe.data.geometry import Geometry
from meetsafe.models.model import Model
from meetsafe.ops.margins import margin
from meetsafe.ops.warps import blurred, warp_matrices, warped

SHAPE, EPS = (3, 12, 16), 4 / 255
UNWARPED = {"degrees": 0.0, "scale": 0.0, "shift": 0.0, "mirror": False}
FIELD = {
    **{name: {"eps": EPS, "steps": 2} for name in ("augmented", "smooth", "coarse", "universal")},
    **{name: {"steps": 2, "area": 0.2} for name in ("patch", "universal-patch")},
    **{name: {} for name in ("spatial", "colour", "corruption")},
    "sparse": {"steps": 2, "pixels": 3},
}


def grey_levels(*shape):
    """8-bit images far enough from black and white that no attack is clipped."""
    return torch.randint(78, 178, shape, generator=torch.Generator().manual_seed(1)) / 255


@pytest.fixture(scope="module")
def linear():
    """A two-class linear model, images, labels, and the gradient of each image's margin."""
    net, images = linear_net(SHAPE, 2), grey_levels(10, *SHAPE)
    labels, weights = net(images).argmax(1), net[1].weight.detach()
    return net, images, labels, (weights[1 - labels] - weights[labels]).view_as(images)


def run(linear, method, **options):
    return meetsafe.attack(*linear[:3], method, **options).images


def sent_through(channel, model, images, labels, method, **options):
    return meetsafe.attack(model, images, labels, method, channel=channel, **options)


def pictures(images):
    return [Image.fromarray((i * 255).round().byte().permute(1, 2, 0).numpy()) for i in images]


def tensor(pictures):
    return torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255


def test_warps_match_scipy_on_an_oblong_image():
    images, one = grey_levels(1, *SHAPE), torch.ones(1)
    turned = warped(images, warp_matrices(25 * one, one, torch.zeros(1, 2), 0 * one), "zeros")
    expected = ndimage.rotate(images, 25, (3, 2), reshape=False, order=1, mode="grid-constant")
    assert np.allclose(turned, expected, atol=1e-5)
    moved = warped(images, warp_matrices(0 * one, one, torch.tensor([[3.0, 1]]), one), "zeros")
    assert np.allclose(moved, ndimage.shift(images.flip(3), (0, 0, 1, 3), order=0), atol=1e-5)


def test_a_blur_wider_than_the_image_matches_scipy():
    images = grey_levels(2, *SHAPE)
    expected = ndimage.gaussian_filter(images, 5, mode="nearest", truncate=3, axes=(2, 3))
    assert np.allclose(blurred(images, 5), expected, atol=1e-5)


@pytest.mark.parametrize("blur", [0.0, 1.0])
def test_unwarped_steps_follow_the_blurred_gradient(linear, blur):
    smoothed = ndimage.gaussian_filter(linear[3], blur, mode="nearest", truncate=3, axes=(2, 3))
    found = run(linear, "augmented", eps=EPS, blur=blur, **UNWARPED)
    assert torch.allclose(found, linear[1] + EPS * torch.tensor(smoothed).sign(), atol=1e-6)


def test_momentum_follows_the_papers_recurrence(linear):
    net, images, labels, _ = linear
    bent = nn.Sequential(Wrapped(nn.Identity(), lambda x: (40 * x).sin()), net).eval()
    point, heading = images, 0
    for _ in range(6):
        leaf = point.clone().requires_grad_()
        (slope,) = torch.autograd.grad(-margin(bent(leaf), labels).sum(), leaf)
        heading = 0.9 * heading + slope / slope.abs().sum((1, 2, 3), keepdim=True)
        point = (point + EPS / 4 * heading.sign()).clamp(images - EPS, images + EPS)
    options = UNWARPED | {"eps": EPS, "steps": 6, "step_size": 0.25}
    assert torch.allclose(run((bent, images, labels), "augmented", **options), point, atol=1e-6)


def test_mirroring_finds_the_change_that_works_both_ways_round(linear):
    options = UNWARPED | {"mirror": True, "steps": 300, "momentum": 1.0}
    change = run(linear, "augmented", eps=EPS, **options) - linear[1]
    both = linear[3] + linear[3].flip(3)
    assert (change * both).sum() > 0.98 * EPS * both.abs().sum()


def test_a_coarse_change_is_the_best_on_its_grid(linear):
    _, images, _, slopes = linear
    # Each column is the enlargement of one cell of the 3x4 grid.
    basis = F.interpolate(torch.eye(12).view(12, 1, 3, 4), SHAPE[1:], mode="bilinear").flatten(1).T
    expected = (EPS * (slopes.flatten(2) @ basis).sign() @ basis.T).view_as(images)
    found = run(linear, "coarse", eps=EPS, quantise=False, **UNWARPED)
    assert torch.allclose(found - images, expected, atol=1e-6)


def test_a_transferred_attack_follows_the_source_alone(linear):
    net, images, _, slopes = linear
    contrary = Wrapped(net, torch.neg)
    found = run(linear, "transfer", eps=EPS, source=contrary, **UNWARPED)
    assert torch.allclose(found, images - EPS * slopes.sign(), atol=1e-6)


def test_a_source_with_other_classes_is_pushed_from_its_own_prediction(linear):
    net, images, _, slopes = linear
    victim = linear_net(SHAPE, 5), images, torch.full((10,), 4)
    found = run(victim, "transfer", eps=EPS, source=net, **UNWARPED)
    assert torch.allclose(found, images + EPS * slopes.sign(), atol=1e-6)
    with pytest.raises(ValueError, match="cannot aim at a target"):
        run(victim, "transfer", eps=EPS, source=net, target=1)


def test_a_source_with_its_own_size_gets_resized_images(linear):
    source = Model(linear_net((1, 6, 8), 2), geometry=Geometry(1, 6, 8))
    change = run(linear, "transfer", eps=EPS, source=source) - linear[1]
    assert change.abs().max() == pytest.approx(EPS, abs=1e-6)


def test_a_universal_change_is_the_closed_form(linear):
    net, images, _, _ = linear
    # No image is ever fooled, so each one keeps pulling.
    sure = Wrapped(net, lambda logits: logits + torch.tensor([100, 0]))
    found = run((sure, images, torch.zeros(10).long()), "universal", eps=EPS, steps=12)
    expected = EPS * (net[1].weight[1] - net[1].weight[0]).sign().view(SHAPE)
    assert torch.allclose(found - images, expected, atol=1e-6)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.3)])
def test_every_batch_gets_the_same_universal_change(linear, norm, eps):
    change = run(linear, "universal", norm=norm, eps=eps, steps=20, batch_size=3) - linear[1]
    assert change.abs().max() > 0
    assert torch.allclose(change, change[:1], atol=1e-6)


def test_an_unreadable_file_does_not_steer_a_universal_change(linear, tmp_path):
    net, images, labels, _ = linear
    paths = write_folder(tmp_path, images)
    paths[-1].write_bytes(b"not an image")
    found = [
        next(campaign(net, files, known, "universal", eps=EPS, steps=9).batches())[1].images[:9]
        for files, known in [(paths, labels), (paths[:9], labels[:9])]
    ]
    assert torch.equal(*found)


def test_a_patch_is_a_square_of_the_best_corners(linear):
    _, images, _, slopes = linear
    found = run(linear, "patch", area=0.1)
    changed = (found != images).any(1)
    assert changed.sum((1, 2)).tolist() == [16] * 10
    assert changed.any(1).sum(1).tolist() == changed.any(2).sum(1).tolist() == [4] * 10
    assert len(changed.flatten(1).unique(dim=0)) > 5
    assert torch.equal(found, torch.where(changed[:, None], (slopes > 0).float(), images))


def test_a_universal_patch_takes_the_colour_that_wins_anywhere(linear):
    def redness(images):
        red, green, blue = images.mean((2, 3)).T
        return torch.stack([green + blue, red], 1)

    images, model = linear[1], Wrapped(nn.Identity(), redness)
    options = {"area": 0.2, "steps": 30, "batch_size": 4}
    found = run((model, images, torch.zeros(10).long()), "universal-patch", **options)
    changed = (found != images).any(1)
    assert (found.permute(0, 2, 3, 1)[changed] == torch.tensor([1, 0, 0])).all()
    # A side of 6 pixels, shrunk by up to a tenth. Turning it may catch a few more pixel centres.
    assert 25 <= changed.sum((1, 2)).min() <= changed.sum((1, 2)).max() <= 38


def test_the_sparse_attack_finds_the_optimum(linear):
    _, images, _, slopes = linear
    best_moves = torch.maximum(slopes * (1 - images), -slopes * images).sum(1).flatten(1)
    found = run(linear, "sparse", pixels=7, steps=2)
    assert (found != images).any(1).sum((1, 2)).tolist() == [7] * 10
    gained = ((found - images) * slopes).sum((1, 2, 3))
    assert torch.allclose(gained, best_moves.topk(7).values.sum(1), atol=1e-5)


def test_the_spatial_attack_turns_as_far_as_it_may_and_no_further():
    def height_of_dot(images):
        return F.pad((images[:, 0].sum(2) * torch.arange(20.0, -21, -1)).sum(1, True), (1, 0))

    dots, model = torch.zeros(4, 1, 41, 41), Wrapped(nn.Identity(), height_of_dot)
    dots[..., 19:22, 35:38] = 1
    found = run((model, dots, torch.zeros(4).long()), "spatial", shift=0.0, tries=200)
    # The dot is 16 pixels right of the centre, so 30 degrees lift it by 8.
    heights = height_of_dot(found)[:, 1] / found.sum((1, 2, 3))
    assert heights.tolist() == pytest.approx([7.9] * 4, abs=0.25)


def test_a_hue_shift_keeps_brightness_and_reaches_the_wanted_hue():
    reddish = torch.tensor([160, 100, 100]).view(1, 3, 1, 1).repeat(4, 1, 2, 2) / 255
    model = Wrapped(nn.Identity(), lambda images: F.pad(images[:, 1, 0, :1], (1, 0)))
    found = run((model, reddish, torch.zeros(4).long()), "colour", mix=0.0, tries=200)
    hues = [360 * colorsys.rgb_to_hsv(*image[:, 0, 0].tolist())[0] for image in found]
    assert hues == pytest.approx([120] * 4, abs=12)
    assert torch.allclose(found.mean(1), reddish.mean(1), atol=1 / 255)


def test_the_corruption_that_hurts_most_is_chosen(linear):
    def attacked(score):
        model = Wrapped(nn.Identity(), lambda images: F.pad(score(images)[:, None], (1, 0)))
        return run((model, linear[1], torch.zeros(10).long()), "corruption")

    grey = attacked(lambda images: -(images - images.roll(1, 1)).abs().mean((1, 2, 3)))
    assert torch.allclose(
        grey, tensor([p.convert("L").convert("RGB") for p in pictures(linear[1])]), atol=1.01 / 255
    )
    framed = attacked(lambda images: images.mean((1, 2, 3)))
    assert (framed[..., :2] == 1).all()
    assert (framed[..., 1:-1, 2:-2] < 1).all()
    captioned = attacked(lambda images: -images.mean((1, 2, 3)))
    assert torch.equal(captioned[..., :10, :], linear[1][..., :10, :])
    assert captioned[..., 10:, :].mean() < 0.2


@pytest.mark.parametrize("method", sorted(FIELD.keys() - {"sparse"}))
def test_the_seed_alone_decides_the_result(linear, method):
    state = torch.get_rng_state()
    first, again, other = (run(linear, method, seed=s, **FIELD[method]) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", sorted(FIELD.keys() - {"colour"}))
@pytest.mark.parametrize("shape", [(1, 3, 7), (5, 9, 6)])
def test_tiny_images_with_any_channels_can_be_attacked(method, shape):
    net, images = linear_net(shape, 3), grey_levels(3, *shape)
    found = run((net, images, net(images).argmax(1)), method, **FIELD[method])
    assert found.shape == images.shape
    assert on_grid(found)
    assert not torch.equal(found, images)


@pytest.mark.parametrize("method", sorted(FIELD.keys() - {"corruption"}))
def test_more_steps_wait_for_the_device_no_more_often(linear, method):
    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            masks = args[1] if "aten.index" in str(function) and isinstance(args[1], list) else []
            self.count += "local_scalar" in str(function) or "nonzero" in str(function)
            self.count += any(mask is not None and mask.dtype == torch.bool for mask in masks)
            return function(*args, **kwargs or {})

    effort = "steps" if "steps" in FIELD[method] else "tries"
    for waits, amount in [(few := Waits(), 2), (many := Waits(), 6)]:
        with waits:
            run(linear, method, **FIELD[method] | {effort: amount})
    assert few.count == many.count > 0


def test_with_an_own_budget_the_norm_only_measures_the_distance(linear):
    result = meetsafe.attack(*linear[:3], "sparse", norm="l2", pixels=3)
    assert torch.equal(result.images, run(linear, "sparse", pixels=3))
    assert torch.allclose(result.distance, (result.images - linear[1]).flatten(1).norm(dim=1))


def test_own_budgets_are_described():
    assert ATTACKS.make("patch", area=0.02).describe() == "a patch on 2% of the image"
    assert ATTACKS.make("sparse", pixels=1).describe() == "1 pixel"


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("patch", {"area": 5.0}, "area must be between 0 and 1"),
        ("universal-patch", {"area": 0.001}, "under one pixel"),
        ("augmented", {"eps": EPS, "scale": 1.0}, "scale must be"),
        ("transfer", {"eps": EPS}, "give source="),
        ("transfer", {"eps": EPS, "source": nn.Linear(2, 2)}, "the source must classify"),
        ("patch", {"eps": EPS}, r"own \(a patch on 5% of the image\).*leave eps out"),
        ("universal", {}, "needs a budget"),
    ],
)
def test_bad_options_are_refused(linear, method, options, message):
    with pytest.raises(ValueError, match=message):
        run(linear, method, **options)


def test_jpeg_is_judged_after_and_budgeted_before(linear):
    net, images, labels, slopes = linear
    files = [io.BytesIO() for _ in images]
    for picture, file in zip(pictures(images + EPS * slopes.sign()), files, strict=True):
        picture.save(file, "jpeg", quality=30)
    expected = tensor([Image.open(file) for file in files])
    result = sent_through("jpeg:30", net, images, labels, "fgsm", eps=EPS)
    assert torch.equal(result.images, expected)
    assert torch.equal(result.success, net(expected).argmax(1) != labels)
    assert result.distance.tolist() == pytest.approx([EPS] * 10, abs=1e-6)
    assert (result.images - images).abs().max() > 5 * EPS


def test_a_resized_image_meets_the_models_own_crop(linear):
    net, images, labels, slopes = linear
    model = Model(net, geometry=Geometry(*SHAPE, resize=(16, 20)))
    expected = [
        picture.resize((17, 13), Image.BILINEAR)
        .resize((20, 16), Image.BILINEAR)
        .crop((2, 2, 18, 14))
        for picture in pictures(images + EPS * slopes.sign())
    ]
    result = sent_through("resize:1", model, images, labels, "fgsm", eps=EPS)
    assert torch.allclose(result.images, tensor(expected), atol=2.01 / 255)


def test_an_attack_at_another_size_goes_through_the_resize(linear):
    net, images, labels, slopes = linear

    def resized(batch, size):
        return F.interpolate(batch, size, mode="bilinear", antialias=True)

    large = ((resized(images, (18, 24)) * 255).round() / 255).requires_grad_()
    (slope,) = torch.autograd.grad(resized(large, SHAPE[1:]), large, slopes)
    result = sent_through("size:18", net, images, labels, "fgsm", eps=EPS)
    assert torch.allclose(
        result.images, resized(large + EPS * slope.sign(), SHAPE[1:]), atol=0.51 / 255
    )
    assert result.distance.tolist() == pytest.approx([EPS] * 10, abs=1e-6)


@pytest.mark.parametrize("method", ["adaptive", "transfer", "universal", "patch"])
@pytest.mark.parametrize("channel", ["jpeg:75", "resize:-1", "size:40"])
def test_a_guard_judges_what_it_receives(guard, model, correct, method, channel):
    images, labels = (part[:4] for part in correct)
    options = {"adaptive": {"queries": 2}, "transfer": {"source": model}}.get(method, {})
    eps = None if method == "patch" else 0.2
    result = sent_through(channel, guard, images, labels, method, eps=eps, steps=2, **options)
    verdict = guard(result.images)
    assert result.images.shape == images.shape
    assert torch.equal(result.success, (verdict.label != labels) & ~verdict.flagged)


@pytest.mark.parametrize("channel", ["jpeg", "png:3", "jpeg:0", "jpeg:7.5", "size:0", "resize:-12"])
def test_bad_channels_are_refused(linear, channel):
    with pytest.raises(ValueError, match=r"must be|leaves nothing"):
        sent_through(channel, *linear[:3], "fgsm", eps=EPS)
