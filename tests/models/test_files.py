import argparse
import enum
import json
import os
from collections import OrderedDict, deque
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import Wrapped, classifier_of, colour_net, fit, smooth_images
from safetensors.torch import save_file
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.guard.file import KIND, VERSION
from meetsafe.models.names import resolve_model
from meetsafe.models.weights import load_weights
from meetsafe.support.storage import read_file, write_file

pytestmark = pytest.mark.filterwarnings(
    "ignore::meetsafe.MeetSafeWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

IMAGES = smooth_images(60)


class Call:
    """Unpickling this calls a function."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class AttributeDict(dict):
    class Nested:
        pass


class Stages(list):
    pass


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_lightning_checkpoint_loads_and_runs_nothing(tmp_path, protocol):
    source, ran = colour_net(seed=1).to(memory_format=torch.channels_last), tmp_path / "ran"
    settings = AttributeDict(
        arguments=argparse.Namespace(rate=0.1),
        objects=[Path("data"), np.ones(3), {Mode.FAST: {1}}, Stages([1, 2]), deque([1])],
        nested=AttributeDict.Nested(),
        backbone=colour_net(seed=3),
        opens=Call(open, str(ran), "w"),
        runs=Call(exec, f"open({str(ran)!r}, 'w')"),
        makes=Call(os.mkdir, str(tmp_path / "made")),
    )
    state = {f"model.net.{k}": v for k, v in source.state_dict(keep_vars=True).items()}
    state["model.net.5.bias"] = torch.cat([torch.ones(3), source[5].bias.detach()])[3:]
    checkpoint = {"state_dict": state, "hyper_parameters": settings, "callbacks": {Mode: {}}}
    torch.save(checkpoint, path := tmp_path / "last.ckpt", pickle_protocol=protocol)
    load_weights(target := colour_net(seed=2), path)
    assert all(map(torch.equal, target.parameters(), source.parameters()))
    assert list(tmp_path.iterdir()) == [path]
    # Loaded in the usual way, the same file does write.
    torch.load(path, weights_only=False)["hyper_parameters"]["opens"].close()
    assert ran.exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_tensors_are_read_from_among_objects(tmp_path, dtype):
    source = colour_net(seed=1).to(dtype)
    torch.save({"state_dict": source.state_dict(), "root": tmp_path}, tmp_path / "w.ckpt")
    load_weights(target := colour_net(seed=2), tmp_path / "w.ckpt")
    assert all(map(torch.equal, target.parameters(), source.float().parameters()))


def test_a_pickled_module_is_not_taken_for_weights(tmp_path):
    torch.save(colour_net(), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=r"save model\.state_dict"):
        load_weights(colour_net(), tmp_path / "w.pt")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_torchscript_file_works_by_its_path_and_is_never_opened_unasked(
    tmp_path, model, clean, frozen
):
    traced = torch.jit.trace(model, clean[:1])
    (torch.jit.freeze(traced) if frozen else traced).save(path := tmp_path / "net.pth")
    fit(path, clean[:60]).save(tmp_path / "guard")
    found = meetsafe.load(tmp_path / "guard", path, exact=True)(clean[:5]).logits
    assert torch.allclose(found, model(clean[:5]), atol=1e-4)
    with pytest.raises(ValueError, match="its model is TorchScript"):
        meetsafe.export(meetsafe.load(tmp_path / "guard", path), tmp_path / "guard.onnx")
    with pytest.raises(ValueError, match="never runs code"):
        meetsafe.load(tmp_path / "guard")
    with pytest.raises(ValueError, match="give its model again"):
        meetsafe.load(edited(tmp_path / "guard", name=str(path)))
    with pytest.raises(ValueError, match="whole model"):
        load_weights(colour_net(), path)


def edited(path, **facts):
    header, tensors = read_file(path, KIND, VERSION)
    header["networks"][0] |= facts
    write_file(path, KIND, VERSION, header, tensors)
    return path


def test_a_name_that_ends_like_an_onnx_file_runs_no_code(tmp_path):
    fit(colour_net(), IMAGES).save(tmp_path / "guard")
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (name := tmp_path / "net.py:f.onnx").touch()
    with pytest.raises(ValueError, match="not an ONNX model"):
        meetsafe.load(edited(tmp_path / "guard", name=str(name)))
    assert not (tmp_path / "ran").exists()


def test_a_guard_remembers_a_hub_model_with_its_weights(tmp_path, monkeypatch):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    monkeypatch.chdir(tmp_path)
    save_file(state, "w.safetensors")
    torch.save(state, pickled := tmp_path / "w.pt")
    guard = fit("timm:test_resnet", IMAGES, weights="w.safetensors", size=16, exact=True)
    guard.save(path := tmp_path / "guard")
    monkeypatch.chdir(tmp_path.parent)
    # Saving it again with the module itself forgets nothing.
    meetsafe.load(path, resolve_model("timm:test_resnet", pickled).module).save(path)
    assert torch.equal(meetsafe.load(path, exact=True)(IMAGES).score, guard(IMAGES).score)
    (tmp_path / "w.safetensors").unlink()
    with pytest.raises(ValueError, match=r"w\.safetensors is gone.*--weights"):
        meetsafe.load(path)
    meetsafe.load(path, weights=pickled).save(path)
    monkeypatch.delattr(torch, "load")
    with pytest.raises(ValueError, match=r"never opens a pickle.*--weights .*w\.pt"):
        meetsafe.load(path)


def vit(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(image_size=16, **sizes, **options)
    return transformers.ViTForImageClassification(config).eval()


def test_a_saved_folder_works_with_or_without_its_processor(tmp_path):
    (net := vit(id2label={0: "cat", 1: "dog"})).save_pretrained(folder := tmp_path / "vit")
    with pytest.warns(MeetSafeWarning, match=r"16x16.*0\.5.*no preprocessor_config\.json"):
        fit(folder, IMAGES).save(tmp_path / "guard")
    assert torch.allclose(classifier_of(folder, IMAGES, mean=0, std=1)(IMAGES), net(IMAGES).logits)
    processor = transformers.ViTImageProcessor(size=16, image_mean=[0.25] * 3, image_std=[2.0] * 3)
    processor.save_pretrained(folder)
    found = classifier_of(folder, IMAGES)(IMAGES)
    assert torch.allclose(found, net((IMAGES - 0.25) / 2).logits, atol=1e-6)
    # The guard keeps the input that it was fitted with.
    guard = meetsafe.load(tmp_path / "guard", exact=True)
    assert torch.allclose(guard(IMAGES).logits, net(2 * IMAGES - 1).logits, atol=1e-6)
    assert list(guard.class_names) == ["cat", "dog"]
    with pytest.raises(ValueError, match="give its folder"):
        resolve_model(folder / "model.safetensors")


def test_a_saved_multi_label_model_is_refused(tmp_path):
    vit(num_labels=3, problem_type="multi_label_classification").save_pretrained(tmp_path)
    for weights in (None, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match="3 independent labels"):
            classifier_of(tmp_path, IMAGES, weights=weights)


def test_a_timm_folder_brings_its_class_names(tmp_path):
    net = timm.create_model("test_resnet", num_classes=2)
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 2, "label_names": ["cat", "dog"]}
    published = {"pretrained_cfg": net.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config | published))
    assert classifier_of(tmp_path, IMAGES).classes.names == ["cat", "dog"]
    assert classifier_of(resolve_model(tmp_path).module, IMAGES).classes.names == ["cat", "dog"]


def test_a_module_brings_its_names_unless_they_are_placeholders_or_reordered(tmp_path):
    named = vit(id2label={0: "cat", 1: "dog"})
    vit().save_pretrained(tmp_path)
    for model, expected in [
        (named, ["cat", "dog"]),
        (Wrapped(named, lambda output: output.logits), ["cat", "dog"]),
        (Wrapped(named, lambda output: output.logits.flip(1)), None),
        (vit(), None),
        (tmp_path, None),
    ]:
        assert classifier_of(model, IMAGES).classes.names == expected


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("m.keras", "m.keras", "Keras model.*format='onnx'"),
        ("m.H5", "m.H5", "Keras model.*format='onnx'"),
        ("m.tflite", "m.tflite", "TFLite.*tf2onnx.convert --tflite"),
        ("saved_model.pb", "", "SavedModel.*--saved-model"),
        ("saved_model.pb", "saved_model.pb", "SavedModel.*--saved-model"),
        ("photo.png", "", "no config.json"),
        ("last.ckpt", "last.ckpt", "add --weights"),
    ],
)
def test_other_files_are_named_with_a_remedy(tmp_path, file, given, message):
    (tmp_path / file).write_bytes(b"content")
    with pytest.raises(ValueError, match=message):
        resolve_model(tmp_path / given)


@pytest.mark.parametrize(
    ("classes", "returned"),
    [
        (4, lambda z: (z.softmax(1), z)),
        (4, lambda z: (z, z.softmax(1))),
        (4, lambda z: [(z / 3).softmax(1), z.argmax(1), z]),
        (4, lambda z: {"probabilities": z.softmax(1), "raw": z, "features": z.repeat(1, 2)}),
        (4, lambda z: (z.log_softmax(1), z.softmax(1), z)),
        (1, lambda z: (z.sigmoid(), z)),
        (1, lambda z: (z[:, 0], z.sigmoid()[:, 0])),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e4])
def test_logits_are_taken_from_beside_their_probabilities(classes, returned, scale):
    net = Wrapped(colour_net(classes), lambda z: scale * z)
    classifier = classifier_of(Wrapped(net, returned), IMAGES)
    for images in (IMAGES, IMAGES[:1]):
        assert torch.equal(classifier(images)[:, -classes:], net(images))


@pytest.mark.parametrize(
    ("returned", "message"),
    [(lambda z: (z.sigmoid(), z), "independent labels"), (lambda z: (z, -z), "cannot tell which")],
)
def test_other_pairs_are_refused(returned, message):
    with pytest.raises(ValueError, match=message):
        classifier_of(Wrapped(colour_net(), returned), IMAGES)


def test_a_gradient_attack_on_a_module_without_gradients_says_so():
    assert classifier_of(colour_net(), IMAGES).has_gradients
    with pytest.warns(MeetSafeWarning, match="fgsm needs gradients"):
        meetsafe.attack(Wrapped(colour_net(), torch.detach), IMAGES[:2], method="fgsm", eps=0.1)


def trunk(width, *last):
    layers = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), *last).eval()


def saved_as(kind, module, folder):
    path, example = folder / f"net.{kind}", IMAGES[:2]
    if kind == "pt2":
        torch.export.save(torch.export.export(module.eval(), (example,)), path)
    elif kind == "pt":
        torch.jit.trace(module.eval(), example).save(path)
    else:
        torch.onnx.export(module, (example,), path, dynamo=False)
    return path


GRAPHS_WITHOUT_HEADS = {
    "cut off": lambda: trunk(512),
    "layer norm": lambda: trunk(8, nn.Linear(8, 192), nn.LayerNorm(192)),
    "identity": lambda: nn.Sequential(OrderedDict(body=trunk(8), fc=nn.Identity())),
}
GRAPHS_WITH_HEADS = {
    "dense": lambda: trunk(8, nn.Linear(8, 512)),
    "batch norm": lambda: trunk(8, nn.Linear(8, 200), nn.BatchNorm1d(200)),
    "new head": lambda: nn.Sequential(GRAPHS_WITHOUT_HEADS["identity"](), nn.Linear(8, 5)),
    "rectified": lambda: nn.Sequential(GRAPHS_WITH_HEADS["new head"](), nn.ReLU()),
    "as in SqueezeNet": lambda: nn.Sequential(nn.Conv2d(3, 1000, 1), *trunk(8)[2:]),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    # An ONNX file does not record an identity.
    list(product(["pt2", "pt", "onnx"], GRAPHS_WITHOUT_HEADS))[:-1],
)
def test_a_graph_without_a_head_is_refused(tmp_path, kind, name):
    with pytest.raises(ValueError, match="no classification head"):
        classifier_of(saved_as(kind, GRAPHS_WITHOUT_HEADS[name](), tmp_path), IMAGES[:2])


@pytest.mark.parametrize("kind", ["pt2", "pt", "onnx"])
@pytest.mark.parametrize("name", GRAPHS_WITH_HEADS)
def test_a_graph_with_an_unusual_head_is_accepted(tmp_path, kind, name):
    module, images = GRAPHS_WITH_HEADS[name]().eval(), IMAGES[:2]
    found = classifier_of(saved_as(kind, module, tmp_path), images)(images)
    assert torch.allclose(found, module(images), atol=1e-5)
