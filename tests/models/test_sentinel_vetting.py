"""A sentinel is normalised and vetted as the guarded model is."""

import pytest
import timm
import torch
from helpers import Wrapped, classifier_of, colour_net, smooth_images

from meetsafe import MeetSafeWarning
from meetsafe.models.classifier import wrap
from meetsafe.models.classifier.setup import wrap_sentinel

IMAGES = smooth_images(4, size=(32, 32))


def test_a_timm_module_gets_its_own_normalisation():
    net, guarded = (
        timm.create_model("test_resnet", num_classes=4),
        classifier_of(colour_net(), IMAGES),
    )
    with pytest.warns(MeetSafeWarning, match="the sentinel: .*--sentinel-mean"):
        sentinel = wrap_sentinel(net.eval(), guarded, size=32)
    mean, std = (torch.tensor(net.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    assert torch.allclose(sentinel(IMAGES), net((IMAGES - mean) / std), atol=1e-6)


@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
def test_unsuitable_modules_are_refused():
    guarded = classifier_of(colour_net(), IMAGES)
    with pytest.raises(ValueError, match=r"the sentinel: .*no classification head"):
        wrap_sentinel(timm.create_model("test_resnet", num_classes=0), guarded)
    with pytest.raises(ValueError, match=r"the sentinel: .*independent labels"):
        wrap_sentinel(Wrapped(colour_net(), torch.sigmoid), guarded)


def test_a_sentinel_that_wants_another_range_is_refused(model, clean):
    guarded, source = wrap(model, clean[:20])
    with pytest.raises(ValueError, match=r"the sentinel: .*another input range.*--sentinel-std"):
        wrap_sentinel(model, guarded, source, std=255)
