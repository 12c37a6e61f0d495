import copy
import pickle

import pytest
import timm
import torch
import torchvision
from helpers import Wrapped, classifier_of, colour_net, smooth_images
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import meetsafe
from meetsafe.bayes import convert, kl, sample
from meetsafe.bayes.layers import bayesian_layers
from meetsafe.models.classifier import Execution

POSTERIORS = pytest.mark.parametrize("posterior", ["mean-field", "mnf"])
IMAGES = smooth_images(4)


@given(
    st.sampled_from(["mean-field", "mnf"]),
    st.sampled_from([{}, {"stride": 2}, {"padding": "same"}, {"padding": (1, 2), "dilation": 2}]),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
    st.sampled_from([(), (1,), (3,)]),
)
def test_a_narrow_convolution_is_the_plain_one(posterior, options, mode, groups, bias, batch):
    plain = nn.Conv2d(4, 8, (3, 1), padding_mode=mode, groups=groups, bias=bias, **options).double()
    maps = torch.randn(*batch, 4, 7, 7, dtype=torch.float64)
    layer = convert(plain, posterior=posterior, spread=1e-5)
    assert isinstance(layer, nn.Conv2d)
    assert torch.allclose(layer(maps), plain(maps), atol=1e-3)
    assert not torch.equal(layer(maps), layer(maps))


@POSTERIORS
@pytest.mark.parametrize("shape", [(6,), (0, 6), (2, 6), (2, 3, 6), (2, 1, 3, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_narrow_dense_layer_is_the_plain_one(posterior, shape, dtype):
    plain, rows = nn.Linear(6, 4, bias=len(shape) != 3, dtype=dtype), 300 * torch.rand(shape)
    found = convert(plain, posterior=posterior, spread=1e-4)(rows.to(dtype))
    torch.testing.assert_close(found, plain(rows.to(dtype)), atol=3, rtol=0.02)


@POSTERIORS
@pytest.mark.parametrize("layers", ["last", "all", ["blocks.1"]])
def test_a_copy_keeps_its_accuracy_and_leaves_the_model_alone(model, correct, layers, posterior):
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    converted = meetsafe.bayes.convert(model, layers, posterior=posterior)
    assert torch.equal(torch.get_rng_state(), state)
    assert not bayesian_layers(model)
    torch.testing.assert_close(
        {k: converted.state_dict()[k] for k in before}, before, atol=0, rtol=0
    )
    with torch.no_grad():
        passes = sample(pickle.loads(pickle.dumps(converted)), correct[0], 10)
    assert passes.std(0).min() > 0
    assert (passes.softmax(2).mean(0).argmax(1) == correct[1]).double().mean() > 0.97


@POSTERIORS
def test_every_parameter_learns_even_from_black_images(posterior):
    converted = convert(colour_net(), "all", posterior=posterior, prior="cauchy")
    (converted(0 * IMAGES).sum() + kl(converted)).backward()
    assert all(weight.grad.isfinite().all() for weight in converted.parameters())


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(4, 2), colour_net()

    def forward(self, images):
        return self.head(self.body(images))


def test_layers_are_chosen_by_running_order_or_by_name():
    assert list(bayesian_layers(convert(HeadFirst()))) == ["head"]
    assert list(bayesian_layers(convert(HeadFirst(), "body"))) == ["body.0", "body.2", "body.5"]
    for wrong, words in [
        ({"layers": ["haed"]}, "try head"),
        ({"layers": []}, "empty"),
        ({"prior": "flat"}, "gaussian, cauchy, gumbel"),
        ({"spread": -1}, "spread"),
    ]:
        with pytest.raises(ValueError, match=words):
            convert(HeadFirst(), **wrong)
    with pytest.raises(ValueError, match="give the original"):
        convert(torch.export.export(colour_net(), (IMAGES,)).module())


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoder(block, 1), nn.Flatten())


@pytest.mark.parametrize(
    "build",
    [
        transformer,
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 3)),
        lambda: timm.layers.StdConv2dSame(3, 2, 3, stride=2),
        lambda: torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 8).encoder.layers[0].mlp,
    ],
)
def test_unusual_layers_draw_and_keep_their_behaviour(build):
    plain = build().eval()
    images = IMAGES[..., :8] if isinstance(plain, torchvision.ops.MLP) else IMAGES
    with torch.no_grad():
        expected, converted = plain(images), convert(plain, "all", spread=1e-4)
        assert torch.allclose(converted(images), expected, atol=0.01)
        assert not torch.equal(converted(images), converted(images))
        assert torch.equal(plain(images), expected)


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        (lambda net: net, 1),
        (lambda net: Wrapped(net, torch.neg), 1),
        (lambda net: Wrapped(net, lambda z: z.mul_(2)), 400),
        (lambda net: nn.Sequential(nn.Dropout(0.1), net), 400),
    ],
)
def test_the_trunk_runs_once_only_where_that_changes_nothing(change, runs):
    torch.manual_seed(0)
    net, calls = convert(colour_net(), spread=0.5), []
    net[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        found = sample(net := change(net), IMAGES, 400)
        assert len(calls) == runs
        spread, centre = torch.std_mean(torch.stack([net(IMAGES) for _ in range(400)]), 0)
    assert ((found.mean(0) - centre).abs() < 0.3 * spread).all()
    assert torch.allclose(found.std(0), spread, rtol=0.25)


@POSTERIORS
@pytest.mark.parametrize("layers", ["last", "all"])
def test_a_bayesian_model_runs_in_batches_and_repeats(layers, posterior):
    classifier = classifier_of(convert(colour_net(), layers, posterior=posterior), IMAGES)
    assert classifier.description.is_random
    assert not classifier.description.batch_dependent
    assert torch.allclose(classifier(IMAGES)[2:3], classifier(IMAGES[2:3]), atol=1e-5)
    fresh = classifier.run_with(Execution(fresh_draws=True))
    assert not torch.equal(fresh(IMAGES), fresh(IMAGES))
