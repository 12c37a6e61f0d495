import pickle
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from helpers import fit, scorer_of, smooth_images, train_until_killed, write_folder
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.data.hashes import image_hashes
from meetsafe.data.labels import Classes
from meetsafe.data.published import Labelled, published
from meetsafe.data.sources import ArraySource, single_source
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import plain_mode
from meetsafe.models.names import resolve_model
from meetsafe.training import loop
from meetsafe.training.examples import Examples, augmented, draw_augmentations
from meetsafe.training.recipe import Recipe, radius_in_pixels
from meetsafe.training.regimes import half_attacked, reverse_cross_entropy

CPU = torch.device("cpu")
RECIPE = Recipe("vgg13", 0.125, epochs=3, batch_size=32, learning_rate=0.03, warmup=0.2, radius=1)


@pytest.fixture(scope="module")
def examples(fashion):
    return Examples.read(Labelled(ArraySource(fashion[0][:1200], 1), fashion[1][:1200]))


@pytest.fixture(scope="module")
def checkpoint(examples, tmp_path_factory):
    loop.train_network(examples, RECIPE, path := tmp_path_factory.mktemp("net") / "net", CPU)
    return path


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("resnet18", "resnet18"),
        ("resnet50", "resnet50"),
        *((f"vgg{n}", f"vgg{n}_bn") for n in (13, 16, 19)),
    ],
)
def test_convolutions_are_torchvisions_but_for_the_stem(name, oracle):
    def shapes(net):
        return [m.weight.shape for m in net.modules() if isinstance(m, torch.nn.Conv2d)][1:]

    with torch.device("meta"):
        assert shapes(Network(Blueprint(name, 1, 3, 10))) == shapes(
            torchvision.models.get_model(oracle)
        )


def test_reverse_cross_entropy_matches_soft_labels():
    logits, labels = torch.randn(9, 5), torch.arange(9) % 5
    expected = F.cross_entropy(-logits, (1 - F.one_hot(labels, 5)) / 4, reduction="none")
    assert torch.allclose(reverse_cross_entropy(logits, labels), expected, atol=1e-6)


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 9))
def test_augmentation_is_a_padded_crop_and_a_mirror(seed, height, width):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (5, height, width, 3), generator=generator, dtype=torch.uint8)
    draws = draw_augmentations(5, generator, flip=True)
    for image, (top, left, mirrored), found in zip(
        pixels, draws, augmented(pixels, draws), strict=True
    ):
        crop = F.pad(image.permute(2, 0, 1), [4] * 4)[:, top : top + height, left : left + width]
        assert torch.equal(found, (crop.flip(2) if mirrored else crop) / 255)
    assert not draw_augmentations(50, generator, flip=False)[:, 2].any()


def test_adversarial_learning_attacks_half_the_batch(model, correct):
    images, labels = correct
    expected = meetsafe.attack(model, images[::2], labels[::2], "fgsm", eps="8/255").images
    mixed = half_attacked(model, images.clone(), labels, 8 / 255)
    assert torch.equal(mixed[1::2], images[1::2])
    assert ((mixed[::2] - expected).abs() < 1e-6).double().mean() > 0.98


def test_the_radius_is_normalised_for_colour_only():
    grey, colour = torch.tensor([0.3]), torch.tensor([0.25] * 3)
    assert [radius_in_pixels(5, "auto", std) for std in (grey, colour)] == [5, 1.25]
    assert radius_in_pixels(5, "pixel", colour) == 5


@pytest.mark.parametrize(
    "changes",
    [
        {"regime": "al"},
        {"regime": "rce", "optimiser": "adamw", "learning_rate": 0.005},
        # Eight channels: the width at which a strided 1x1 shortcut corrupted memory.
        {"architecture": "resnet18", "learning_rate": 0.1},
    ],
)
def test_each_regime_learns_whatever_mode_the_caller_is_in(examples, fashion, changes, tmp_path):
    with plain_mode():
        loop.train_network(examples, replace(RECIPE, **changes), tmp_path / "net", CPU)
    predicted = resolve_model(tmp_path / "net", device="cpu").module(fashion[0][-500:]).argmax(1)
    # Chance is 0.1. So short a run lands anywhere above this, by the processor's rounding.
    assert (predicted == fashion[1][-500:]).double().mean() > 0.35


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_a_killed_run_resumes_to_the_same_weights(examples, optimiser, tmp_path):
    recipe = replace(RECIPE, optimiser=optimiser)
    loop.train_network(examples, recipe, checkpoint := tmp_path / "whole", CPU)
    train_until_killed(examples, recipe, tmp_path / "net", step=50)
    with pytest.warns(MeetSafeWarning, match="stopped at step 50 of 114"):
        resolve_model(tmp_path / "net")
    loop.train_network(examples, recipe, tmp_path / "net", CPU)
    resumed, whole = Checkpoint.load(tmp_path / "net"), Checkpoint.load(checkpoint)
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


def test_another_jobs_checkpoint_is_not_overwritten(examples, checkpoint):
    with pytest.raises(ValueError, match="other settings or data"):
        loop.train_network(examples, replace(RECIPE, epochs=4), checkpoint, CPU)


TF32_SCRIPT = """
import sys, pathlib, torch
from meetsafe.data.published import Labelled
from meetsafe.data.sources import ArraySource
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network
from meetsafe.training.recipe import Recipe

cudnn, seen = torch.backends.cudnn, set()
def note(*_):
    seen.add((cudnn.conv.fp32_precision == "tf32", cudnn.deterministic, cudnn.benchmark))
torch.nn.modules.module.register_module_forward_hook(note)
examples = Examples.read(Labelled(ArraySource(torch.rand(4, 1, 8, 8), 1), torch.arange(4)))
cudnn.benchmark = True
for name, setting in enumerate(["cudnn.allow_tf32 = False", "cudnn.conv.fp32_precision = 'ieee'"]):
    exec(setting)
    path = pathlib.Path(sys.argv[1], str(name))
    train_network(examples, Recipe("sentinel", 0.03, epochs=1), path, torch.device("cpu"))
    print(seen, cudnn.deterministic, cudnn.benchmark)
    cudnn.allow_tf32 = True
"""


def test_the_users_tf32_choice_is_kept(tmp_path):
    # In a process of its own, because PyTorch's precision flags cannot all be put back.
    words = [sys.executable, "-c", TF32_SCRIPT, tmp_path]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["{(False, True, False)} False True"] * 2, done.stderr


def test_divergence_is_an_error(examples, tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        loop.train_network(
            examples, replace(RECIPE, epochs=1, learning_rate=1e30), tmp_path / "n", CPU
        )


def test_a_guard_remembers_its_checkpoint_and_avoids_its_training_images(
    checkpoint, fashion, tmp_path
):
    images = fashion[0][1100:1400]
    with pytest.warns(MeetSafeWarning, match="left out 100 images that the model trained on"):
        fit(checkpoint, images).save(tmp_path / "guard")
    guard = meetsafe.load(tmp_path / "guard")
    with pytest.warns(MeetSafeWarning, match="left out"):
        guard.recalibrate(fashion[0][1100:1500])
    assert not torch.isin(scorer_of(guard).calibration.held_out, image_hashes(images[:100])).any()


def test_class_folders_of_ones_own(tmp_path):
    write_folder(tmp_path, smooth_images(3), ["owl/a.png", "cat/b.png", "owl/c.png"])
    examples = Examples.read(Labelled(single_source(tmp_path, None)), size=8)
    assert (examples.classes.names, examples.labels.tolist()) == (["cat", "owl"], [0, 1, 1])
    assert examples.pixels.shape == (3, 8, 8, 3)
    write_folder(tmp_path, smooth_images(1), ["2/d.png"])
    assert Examples.read(Labelled(single_source(tmp_path, None))).labels.tolist() == [0, 1, 2, 2]
    with pytest.raises(ValueError, match="needs labels"):
        Examples.read(Labelled(single_source(tmp_path / "owl", None)))


def write_mnist(root, images, labels, folder="MNIST"):
    (raw := root / folder / "raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        header = struct.pack(">IIII", 2051, *images.shape[:3])
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">II", 2049, 4) + bytes(labels)
        )


def write_cifar(root, images, labels):
    (folder := root / "cifar-10-batches-py").mkdir()
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(4, -1), "labels": labels}
    (folder / "test_batch").write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))


def write_stl(root, images, labels):
    (folder := root / "stl10_binary").mkdir()
    (folder / "test_X.bin").write_bytes(images.transpose(0, 3, 2, 1).tobytes())
    (folder / "test_y.bin").write_bytes(bytes(label + 1 for label in labels))


def write_tiny_imagenet(root, images, labels):
    folder, pixels = root / "tiny-imagenet-200", torch.tensor(images).permute(0, 3, 1, 2) / 255
    write_folder(folder / "val" / "images", pixels, [f"val_{row}.JPEG" for row in range(4)])
    rows = [f"val_{row}.JPEG\tn0{label}\t0\t0\t9\t9\n" for row, label in enumerate(labels)]
    (folder / "val" / "val_annotations.txt").write_text("".join(rows))
    (folder / "wnids.txt").write_text("n03\nn00\nn02\nn01\n")
    write_folder(folder / "train", pixels, [f"n0{label}/images/a.JPEG" for label in range(4)])
    training = published("tiny-imagenet", "train", root)
    assert [training.class_names[k] for k in training.labels] == ["n00", "n01", "n02", "n03"]


@pytest.mark.parametrize(
    ("name", "shape", "write"),
    [
        ("mnist", (28, 28, 1), write_mnist),
        ("fashion-mnist", (28, 28, 1), lambda *data: write_mnist(*data, "FashionMNIST")),
        ("cifar10", (32, 32, 3), write_cifar),
        ("stl10", (96, 96, 3), write_stl),
        ("tiny-imagenet", (64, 64, 3), write_tiny_imagenet),
    ],
)
def test_published_formats(name, shape, write, tmp_path, monkeypatch):
    for reader in (torchvision.datasets.cifar, torchvision.datasets.stl10):
        monkeypatch.setattr(reader, "check_integrity", lambda *file: True)
    images = np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8)
    write(tmp_path, images, [3, 0, 2, 1])
    examples = Examples.read(data := published(name, "test", tmp_path))
    for_nameless_model = Examples.shaped(data, examples.geometry, Classes(10))
    assert for_nameless_model.labels.tolist() == [3, 0, 2, 1]
    assert np.array_equal(examples.pixels, images)
    assert examples.labels.tolist() == [3, 0, 2, 1]
    assert np.allclose(examples.std, (images / 255).std((0, 1, 2)), atol=1e-4)
