"""The first release built torchvision's Inception models without `transform_input`."""

import warnings
from pathlib import Path

import pytest
import torch
from helpers import smooth_images
from torchvision import models

import meetsafe
from meetsafe.models.classifier import wrap
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.support.storage import read_file, write_file

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1-default.safetensors"
IMAGES = smooth_images(2, size=(32, 32))


@pytest.mark.parametrize("transformed", [False, True])
def test_an_old_guard_keeps_the_setting_that_it_was_fitted_with(tmp_path, transformed):
    torch.manual_seed(0)
    net = models.GoogLeNet(10, False, transformed, init_weights=False)
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(net.eval().state_dict(), weights := tmp_path / "weights.pt")
    # A stored guard is rewritten for this network. Its filters are repeated for colour.
    header, tensors = read_file(FIXTURE, "guard", 1)
    header["model"] |= {"fingerprint": fingerprint(net), "name": None, "mean": None, "std": None}
    header["geometry"] |= {"channels": 3, "height": 32, "width": 32}
    tensors |= {k: v.repeat(1, 3, 1, 1) for k, v in tensors.items() if k.endswith("filters")}
    tensors["probe_logits"] = net(wrap(net, IMAGES)[0].probe()).detach()
    write_file(path := tmp_path / "guard", "guard", 1, header, tensors)
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as notes:
            guard = meetsafe.load(path, "torchvision:googlenet", weights=weights, exact=True)
        assert any("fit a new guard" in str(note.message) for note in notes) != transformed
        assert torch.allclose(guard(IMAGES).logits, net(IMAGES), atol=1e-4)
        guard.save(path)
