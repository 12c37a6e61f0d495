import copy
import threading

import pytest
import timm
import torch
from helpers import Wrapped, classifier_of, colour_net, smooth_images
from torch import nn

from meetsafe.models.classifier import Execution, tuning

IMAGES = smooth_images(8)


def tuned(exact, taps=(), *, low_precision):
    return exact.run_with(Execution(tuned=True, low_precision=low_precision, taps=taps))


def norms_in(classifier):
    return sum(isinstance(m, nn.BatchNorm2d) for m in classifier.copy.module.modules())


def test_folding_keeps_logits_and_tapped_features_and_spares_the_original(model, clean):
    exact, before = classifier_of(model, clean), copy.deepcopy(model.state_dict())
    fast = tuned(exact, ["blocks.1.0", "blocks.2"], low_precision=False)
    ours, theirs = (c.trace(clean[:9], ["blocks.1.0", "blocks.2"]) for c in (fast, exact))
    assert norms_in(fast) == 1
    torch.testing.assert_close(
        (ours.logits, ours.features), (theirs.logits, theirs.features), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_negative_scale_is_not_folded_through_a_max_pool(model, clean):
    model.blocks[0][2].weight.data[0] *= -1
    assert norms_in(tuned(classifier_of(model, clean), low_precision=False)) == 1


def test_a_convolution_that_also_feeds_a_shortcut_is_not_folded():
    class Shortcut(nn.Sequential):
        def forward(self, images):
            maps = self[0](images)
            return (maps + self[1](maps)).mean((2, 3))

    net = Shortcut(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    net[1].running_mean += 1
    assert torch.allclose(
        tuned(classifier_of(net, IMAGES), low_precision=False)(IMAGES), net(IMAGES)
    )


@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_bfloat16_gradients_point_the_same_way(model, clean, kind, monkeypatch):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda device: True)
    images = clean[:8]
    if kind == "transformer":
        model = timm.models.VisionTransformer(28, 7, 1, 10, embed_dim=64, depth=2, num_heads=2)
    exact = classifier_of(model, images)
    fast, leaf = tuned(exact, low_precision=True), images.clone().requires_grad_()
    ours, theirs = (
        torch.autograd.grad(c(leaf)[:, 0].sum(), leaf)[0].flatten(1) for c in (fast, exact)
    )
    assert fast.copy.bfloat16
    assert torch.cosine_similarity(ours, theirs).mean() > 0.95


def test_without_the_hardware_precision_stays_full(model, clean, monkeypatch):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda device: False)
    assert not tuned(classifier_of(model, clean), low_precision=True).copy.bfloat16


def test_a_model_that_cannot_be_copied_is_searched_as_it_is():
    net = Wrapped(colour_net(), torch.neg)
    net.lock = threading.Lock()
    exact = classifier_of(net, IMAGES)
    assert tuned(exact, low_precision=True).copy is None
