import copy
from types import SimpleNamespace

import pytest
import timm
import torch
from helpers import Wrapped, classifier_of, colour_net, fit, scorer_of, smooth_images
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning

IMAGES = smooth_images(120)
quiet = pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")


@pytest.mark.parametrize("detector", ["default", "meetsafe"])
def test_a_model_in_training_mode_is_handed_back_as_it_came(model, clean, detector):
    net = nn.Sequential(model, nn.Dropout(0.5)).train()
    model.blocks[0].eval().requires_grad_(False)

    def condition():
        modules = [(m.training, len(m._forward_hooks)) for m in net.modules()]
        return modules, [(p.requires_grad, p.grad, p.stride()) for p in net.parameters()]

    before, weights, random_state = (
        condition(),
        copy.deepcopy(net.state_dict()),
        torch.get_rng_state(),
    )
    guard = fit(net, clean[:200], detector=detector)
    meetsafe.attack(guard, clean[:4], [0, 0, 0, 0], "pgd", eps="8/255", steps=2)
    assert torch.equal(guard(clean[:20]).score, guard(clean[:20]).score)
    assert condition() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(weights[key], value) for key, value in net.state_dict().items())


@pytest.mark.parametrize(
    "form",
    [
        lambda z: {"logits": z, "embedding": z.repeat(1, 2)},
        lambda z: {"scores": z, "loss": z.sum()},
        lambda z: (z.mean(), z, z[:, :, None, None].expand(-1, -1, 2, 2)),
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[:, :, None, None],
        lambda z: z.squeeze(),
    ],
)
@pytest.mark.parametrize("count", [1, 4])
def test_logits_are_found(form, count):
    classifier = classifier_of(Wrapped(colour_net(), form), IMAGES)
    assert torch.equal(classifier(IMAGES[:count]), colour_net()(IMAGES[:count]))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda z: (z, z[:, :2]), r"item 0: tensor \(3, 4\), item 1: tensor \(3, 2\)"),
        (lambda z: {"a": z, "b": z}, "a: tensor .* b: tensor"),
        (lambda z: z.view(-1, 2, 2), r"tensor \(3, 2, 2\)\. Wrap it"),
        (lambda z: z.argmax(1), "one float tensor"),
    ],
)
def test_an_ambiguous_output_is_listed(form, message):
    with pytest.raises(ValueError, match=message):
        classifier_of(Wrapped(colour_net(), form), IMAGES)


@pytest.mark.parametrize(
    ("form", "scale"),
    [
        (lambda z: z.softmax(1), 100),
        (lambda z: (z.softmax(1) + z.exp() / z.exp().sum(1, True)) / 2, 1),
    ],
)
def test_probabilities_are_reported_and_cost_attacks_nothing(model, correct, form, scale):
    sharp, arguments = Wrapped(model, lambda z: scale * z), (*correct, "fgsm")
    with pytest.warns(MeetSafeWarning, match="probabilities"):
        found = meetsafe.attack(Wrapped(sharp, form), *arguments, eps="16/255")
    expected = meetsafe.attack(sharp, *arguments, eps="16/255")
    assert expected.success.sum() > 100
    assert torch.equal(found.success, expected.success)


@quiet
@pytest.mark.parametrize(
    "form",
    [lambda z: z, lambda z: z[:, 0], lambda z: z.sigmoid().squeeze(1), lambda z: z.sigmoid() * 1.0],
)
def test_a_single_output_is_two_classes(form):
    net = colour_net(classes=1)
    net[-1].bias.data -= net(IMAGES).mean().data
    verdict = fit(Wrapped(net, form), IMAGES)(IMAGES)
    assert torch.equal(verdict.label, (net(IMAGES)[:, 0] > 0).long())
    assert torch.allclose(verdict.logits.softmax(1)[:, 1], net(IMAGES)[:, 0].sigmoid())


class Reuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(3, 3, 1), nn.ReLU(inplace=True)

    def forward(self, images):
        return self.relu(self.conv(self.relu(self.conv(images.sub_(0.5))))).mean((2, 3))


@quiet
def test_features_survive_in_place_steps_and_reuse():
    torch.manual_seed(1)
    net, images = Reuse(), IMAGES.clone()
    features = classifier_of(net, images).trace(images, ["conv#1", "conv"]).features
    first = net.conv(IMAGES - 0.5)
    assert first.min() < 0
    assert torch.equal(features["conv#1"], first.flatten(2))
    assert torch.equal(features["conv"], net.conv(first.relu()).flatten(2))
    assert torch.equal(images, IMAGES)


class Permuted(nn.Module):
    """Channels-last maps, with as many channels as rows and columns."""

    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(3, 16, 1), nn.Linear(16, 16)

    def forward(self, images):
        return self.dense(self.conv(images).permute(0, 2, 3, 1)).mean((1, 2))


def test_pooling_runs_over_positions_in_any_layout():
    net = Permuted()
    features = classifier_of(net, IMAGES).trace(IMAGES, ["conv", "dense"]).features
    assert torch.allclose(features["conv"].mean(2), net.conv(IMAGES).mean((2, 3)), atol=1e-6)
    assert torch.allclose(features["dense"].mean(2), net(IMAGES), atol=1e-6)


def test_a_transformers_blocks_are_found_and_its_tokens_are_positions():
    vit = timm.models.VisionTransformer(16, 4, embed_dim=24, depth=4, num_heads=2, num_classes=3)
    classifier = classifier_of(vit, IMAGES)
    assert {f"blocks.{index}" for index in range(4)} <= set(classifier.description.blocks)
    features = classifier.trace(IMAGES[:2], ["patch_embed", "blocks.3"]).features
    assert [tuple(f.shape) for f in features.values()] == [(2, 24, 16), (2, 24, 17)]
    assert (
        scorer_of(fit(vit, IMAGES, detector="lrd", pooled=True)).detector.signals[0].chosen.max()
        < 24
    )


def test_layers_can_be_named(model, clean):
    assert scorer_of(fit(model, clean[:100], detector="lrd", layer="blocks.1")).detector.layers == {
        "blocks.1"
    }
    with pytest.raises(ValueError, match=r"no layer 'block\.1'.*blocks\.1"):
        fit(model, clean[:100], detector="lrd", layer="block.1")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("detector", ["default", "meetsafe"])
def test_inputs_follow_the_models_precision(model, clean, dtype, detector):
    model.to(dtype)
    verdict = fit(model, clean[:100], detector=detector)(clean[100:120])
    assert torch.equal(verdict.label, model(clean[100:120].to(dtype)).argmax(1))
    assert verdict.score.dtype == torch.float64
    assert len(verdict.score.unique()) > 15


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("detector", ["default", "meetsafe"])
def test_a_guard_follows_its_model_between_devices(model, clean, fresh, detector):
    guard = fit(model.cuda(), clean, detector=detector)
    on_gpu = guard(fresh.cuda()).flagged
    assert meetsafe.attack(guard, fresh[:8].cuda(), [0] * 8, eps=0.1).images.is_cuda
    model.cpu()
    assert (guard(fresh).flagged == on_gpu.cpu()).double().mean() > 0.99


def test_a_missing_device_is_named(model_name, clean):
    with pytest.raises(ValueError, match="device cuda:99 is not available"):
        fit(model_name, clean, device="cuda:99")


def test_a_random_model_is_averaged_and_repeats_in_any_batch():
    net = Wrapped(colour_net(), lambda z: z + torch.randn_like(z))
    with pytest.warns(MeetSafeWarning, match="random"):
        guards = [fit(net, IMAGES[:60], seed=seed) for seed in (0, 0, 1)]
    first, again, other = (guard(IMAGES[60:70]) for guard in guards)
    assert torch.equal(first.score, again.score)
    assert not torch.equal(first.logits, other.logits)
    assert torch.allclose(guards[0](IMAGES[63]).score, first.score[3], atol=1e-4)
    assert (first.logits - colour_net()(IMAGES[60:70])).std() < 0.6


def test_batch_statistics_cannot_leak_between_images():
    classifier = classifier_of(
        nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), colour_net()), IMAGES
    )
    assert torch.equal(classifier(IMAGES[:9])[:1], classifier(IMAGES[:1]))


def test_a_model_that_fails_on_channels_last_input_still_works():
    features = Wrapped(nn.Conv2d(3, 2, 9), lambda maps: maps.view(len(maps), -1))
    net = nn.Sequential(features, nn.Linear(128, 3))
    assert torch.equal(fit(net, IMAGES)(IMAGES).label, net(IMAGES).argmax(1))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_model_is_tapped_at_its_logits():
    guard = fit(torch.jit.script(colour_net()), IMAGES, detector="lrd")
    assert scorer_of(guard).detector.layers == {"logits"}


def test_mean_and_std_normalise_the_input():
    mean, std = torch.tensor([0.1, 0.5, 0.9]), [0.2, 0.3, 0.4]
    expected = colour_net()((IMAGES - mean.view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))
    assert torch.equal(classifier_of(colour_net(), IMAGES, mean=mean, std=std)(IMAGES), expected)
    for wrong in ({"std": 0}, {"mean": [0.1, 0.2]}, {"mean": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            classifier_of(colour_net(), IMAGES, **wrong)


def test_the_input_comes_from_the_images_or_from_size(model):
    mixed = [IMAGES[0], smooth_images(1, size=(20, 30))[0]]
    assert classifier_of(colour_net(), IMAGES[:, :1]).geometry.shape == (3, 16, 16)
    assert classifier_of(model, mixed, size=28).geometry.shape == (1, 28, 28)
    with pytest.raises(ValueError, match=r"differ in size \(16x16, 20x30\).*--size"):
        classifier_of(model, mixed)
    with pytest.raises(ValueError, match=r"fails on images shaped \(3, 16, 16\).*--size"):
        classifier_of(model, IMAGES)
