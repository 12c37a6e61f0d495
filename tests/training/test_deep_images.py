"""Training and hardening read 12-bit files at their own depth, and remember it."""

import numpy as np
import pytest
import torch
from helpers import colour_net, smooth_images
from PIL import Image

import meetsafe
from meetsafe.models.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")

IMAGES = 0.2 + 0.8 * smooth_images(60, 1)


@pytest.fixture
def folder(tmp_path):
    for row, image in enumerate(IMAGES):
        (place := tmp_path / "images" / str(row % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 4095).numpy().astype(np.uint16)).save(place / f"{row}.png")
    return tmp_path / "images"


@pytest.mark.parametrize("job", ["train", "harden"])
def test_the_checkpoint_has_the_depth_and_the_true_brightness(command, folder, tmp_path, job):
    path = tmp_path / "net"
    if job == "train":
        words = "--arch=resnet18", "--width=0.06", "--epochs=1"
        assert command("train", folder, "-o", path, *words).exit_code == 0
    else:
        meetsafe.harden(colour_net(), folder, path, eps=0.1, epochs=1, width=0.1, sentinel_size=8)
    checkpoint = Checkpoint.load(path)
    assert checkpoint.geometry.depth == 12
    assert torch.allclose(checkpoint.weights["mean"], IMAGES.mean(), atol=0.02)
