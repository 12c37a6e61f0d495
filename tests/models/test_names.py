import pickle
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import classifier_of, colour_net, fit, picture, scorer_of, smooth_images
from safetensors.torch import save_file
from torch import nn

import meetsafe
from meetsafe.models.names import resolve_model
from meetsafe.models.user_code import imported
from meetsafe.models.weights import load_weights

PHOTO = smooth_images(1, size=(300, 421))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


CHECKPOINTS = {
    "plain": lambda state: state,
    "parallel": lambda state: prefixed(state, "module."),
    "compiled": lambda state: prefixed(state, "_orig_mod.module."),
    "nested": lambda state: {"epoch": 3, "best": torch.tensor(0.9), "net": state},
    "lightning": lambda state: {
        "state_dict": prefixed(state, "model.") | {"loss.w": torch.ones(1)}
    },
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_load(tmp_path, form):
    source, target = colour_net(seed=1), colour_net(seed=2)
    torch.save(CHECKPOINTS[form](source.state_dict()), tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt")
    assert torch.equal(target(PHOTO), source(PHOTO))


def test_weights_saved_on_a_gpu_load_on_the_cpu(tmp_path, monkeypatch):
    source, target = colour_net(seed=1), colour_net(seed=2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(source.state_dict(), tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt")
    assert torch.equal(target(PHOTO), source(PHOTO))


def test_mismatched_weights_get_a_short_list(tmp_path):
    state = colour_net(classes=7).state_dict() | {f"extra{i}": torch.ones(1) for i in range(50)}
    del state["0.bias"]
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=r"missing: 0\.bias.*and 45 more; wrong shape: 5\.weight"):
        load_weights(colour_net(), tmp_path / "w.pt")


def test_two_sets_of_weights_are_not_chosen_between(tmp_path):
    state = colour_net().state_dict()
    torch.save({"student": state, "teacher": state}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match="student, teacher"):
        load_weights(colour_net(), tmp_path / "w.pt")


def test_weights_files_run_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "w.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(ValueError, match=r"w\.pt.*could run code"):
        load_weights(colour_net(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("length", [0, 300])
def test_damaged_weights_are_named(tmp_path, name, length):
    path = tmp_path / name
    (torch.save if name == "w.pt" else save_file)(colour_net().state_dict(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{name}: .*(empty|cut short)"):
        load_weights(colour_net(), path)


def test_code_can_import_its_neighbours_and_take_weights(tmp_path):
    (tmp_path / "my_layers.py").write_text("from helpers import colour_net\n")
    (tmp_path / "net.py").write_text("from my_layers import colour_net as build\n")
    save_file(colour_net(seed=5).state_dict(), tmp_path / "w.safetensors")
    loaded = resolve_model(f"{tmp_path}/net.py:build", tmp_path / "w.safetensors", "cpu")
    assert torch.equal(loaded.module(PHOTO), colour_net(seed=5)(PHOTO))
    assert loaded.name is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "not a model name"),
        ("absent.py:f", "no such Python file"),
        (f"{torch.__path__[0]}/version.py:absent", "AttributeError"),
        ("timm:absent", "cannot load timm:absent"),
        ("torchvision:absent", "cannot load torchvision:absent"),
        ("absent.pt2", "no such file"),
        (5, "not int"),
    ],
)
def test_bad_names_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        resolve_model(name)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)])
@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
def test_an_export_archive_takes_any_batch_and_has_layers(tmp_path, dynamic, last):
    net, images = colour_net(), smooth_images(101)
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    program = torch.export.export(nn.Sequential(*net, last), (images[:4],), dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "net.pt2")
    guard = fit(path, images, detector="lrd")
    assert scorer_of(guard).detector.layers != {"logits"}
    for count in (1, 101):
        expected = net(images[:count]).log_softmax(1)
        assert torch.allclose(guard(images[:count]).logits.log_softmax(1), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_timm_models_bring_their_preprocessing_and_take_fine_tuned_weights(tmp_path, name):
    net = timm.create_model(name, num_classes=5).eval()
    save_file(net.state_dict(), weights := tmp_path / "w.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    classifier = classifier_of(f"timm:{name}", PHOTO, weights=weights, device="cpu")
    found = classifier(classifier.geometry.conform(PHOTO[0])[None])
    assert torch.allclose(found, net(transform(picture(PHOTO[0]))[None]), atol=1e-5)


def test_timms_class_names_are_short_and_carry_their_wordnet_id(monkeypatch):
    build = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: build(name))
    assert resolve_model("timm:test_resnet").class_names[0] == "tench, Tinca tinca, n01440764"


def test_torchvision_models_bring_their_preprocessing(tmp_path):
    net = torchvision.models.resnet18().eval()
    torch.save(net.state_dict(), weights := tmp_path / "w.pt")
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    classifier = classifier_of("torchvision:resnet18", PHOTO, weights=weights, device="cpu")
    found = classifier(classifier.geometry.conform(PHOTO[0])[None])
    assert torch.allclose(found, net(transform(picture(PHOTO[0]))[None]), atol=1e-4)
    assert {"layer1", "layer2", "layer3", "layer4"} <= set(classifier.description.blocks)


def tiny_vit(folder, processor):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=16, patch_size=4, num_hidden_layers=4, id2label={0: "cat", 1: "dog"}, **sizes
    )
    net = transformers.ViTForImageClassification(config).eval()
    net.save_pretrained(folder)
    processor.save_pretrained(folder)
    return net


@pytest.mark.parametrize(
    "processor",
    [
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 16}),
        transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16),
        transformers.LevitImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        transformers.PoolFormerImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        transformers.MobileViTImageProcessor(size={"shortest_edge": 18}, crop_size=16),
        transformers.EfficientNetImageProcessor(size={"height": 16, "width": 16}),
    ],
)
def test_a_guard_file_remembers_a_hub_model(tmp_path, processor):
    net = tiny_vit(tmp_path / "vit", processor)
    fit(f"hf:{tmp_path}/vit", smooth_images(80), detector="meetsafe").save(tmp_path / "guard")
    guard = meetsafe.load(tmp_path / "guard", device="cpu")
    expected = net(**processor(picture(PHOTO[0]), return_tensors="pt")).logits
    assert torch.allclose(guard(PHOTO).logits, expected, atol=1e-3)
    assert next(guard.scan(PHOTO))["class_name"] == ["cat", "dog"][expected.argmax()]


def test_preprocessing_that_we_cannot_reproduce_is_refused(tmp_path):
    net = tiny_vit(tmp_path, transformers.ViTImageProcessor(size={"height": 16, "width": 16}))
    padding = {"do_pad": True, "pad_size": {"height": 40, "width": 40}}
    transformers.ViTImageProcessor(size=net.config.image_size, **padding).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="more than a resize"):
        resolve_model(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *[(family, {}) for family in ("Levit", "PoolFormer", "MobileViT", "EfficientNet")],
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0}),
        ("ConvNext", {}),
    ],
)
def test_default_processors_are_reproduced(tmp_path, family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    tiny_vit(tmp_path, processor)
    model = resolve_model(f"hf:{tmp_path}", device="cpu")
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (model.mean, model.std))
    expected = processor(picture(PHOTO[0]), return_tensors="pt")["pixel_values"][0]
    expected = expected.flip(0) if family == "MobileViT" else expected
    errors = (model.geometry.conform(PHOTO[0]) - (expected * std + mean)).abs()
    # Pillow and PyTorch break ties between nearest neighbours differently.
    assert errors.quantile(0.99 if options else 1.0) < 2.1 / 255


TRANSFORMERS = {
    "ViT": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
    "Dinov2": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
    "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
}


@pytest.mark.parametrize("family", TRANSFORMERS)
@pytest.mark.parametrize("classes", [3, 5])
def test_hugging_faces_own_weights_file_loads(tmp_path, family, classes):
    for folder, count in [("base", 3), ("tuned", classes)]:
        config = getattr(transformers, f"{family}Config")(
            image_size=16, patch_size=4, num_labels=count, **TRANSFORMERS[family]
        )
        net = transformers.AutoModelForImageClassification.from_config(config).eval()
        net.save_pretrained(tmp_path / folder)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path / "base")
    name, weights = f"hf:{tmp_path}/base", tmp_path / "tuned" / "model.safetensors"
    images = smooth_images(2)
    found = classifier_of(name, images, weights=weights, device="cpu")(images)
    assert torch.allclose(found, net(2 * images - 1).logits, atol=1e-6)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    assert torch.equal(
        classifier_of(name, images, weights=tmp_path / "w.pt", device="cpu")(images), found
    )
    torch.save(dict(list(net.state_dict().items())[1:]), tmp_path / "w.pt")
    with pytest.raises(ValueError, match="do not fit the model; missing"):
        resolve_model(name, tmp_path / "w.pt")


@pytest.mark.parametrize("name", ["googlenet", "inception_v3", "squeezenet1_1"])
def test_torchvision_models_fine_tuned_as_its_tutorial_does(tmp_path, name):
    if name == "squeezenet1_1":
        net = torchvision.models.squeezenet1_1()
        net.classifier[1] = nn.Conv2d(512, 5, 1)
    else:
        # These are the options with which torchvision builds its pretrained models.
        options = {"transform_input": True, "aux_logits": name == "inception_v3"}
        net = torchvision.models.get_model(name, init_weights=False, **options)
        net.fc = nn.Linear(net.fc.in_features, 5)
    torch.save(net.state_dict(), weights := tmp_path / "w.pt")
    module = resolve_model(f"torchvision:{name}", weights, "cpu").module
    seen = []
    for each in (module, net):
        first = next(layer for layer in each.modules() if isinstance(layer, nn.Conv2d))
        first.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
    images = smooth_images(1, size=(75, 75))
    assert torch.equal(module.eval()(images), net.eval()(images))
    assert torch.equal(*seen)


class MakesATensor(nn.Module):
    def forward(self, images):
        return images.sum((2, 3)) + torch.ones(3, device=images.device)


def test_an_export_archive_moves_to_the_device_with_the_tensors_that_it_makes(tmp_path):
    images = smooth_images(2)
    torch.export.save(torch.export.export(MakesATensor(), (images,)), path := tmp_path / "net.pt2")
    assert resolve_model(path, device="meta").module(images.to("meta")).is_meta


NET = """
import torch
class Net(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) * {scale}
def build():
    return Net()
"""
PLUGIN = "class Setting:\n    value = 7\n"
UNPICKLE = """
import pickle, sys
guards, images, setting = pickle.load(sys.stdin.buffer)
print([round(float(guard(images).logits.sum())) for guard in guards], setting.value)
"""


def test_pickled_guards_of_the_users_files_open_in_a_new_process(tmp_path):
    lazy = "def build():\n    from pickled_layers import Net\n    return Net()\n"
    files = {"a/net.py": NET.format(scale=2), "b/net.py": NET.format(scale=3), "c/net.py": lazy}
    files |= {"c/pickled_layers.py": NET.format(scale=5), "my plugin.v2.py": PLUGIN}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    guards = [fit(f"{tmp_path}/{folder}/net.py:build", smooth_images(60)) for folder in "abca"]
    with imported(tmp_path / "my plugin.v2.py") as plugin:
        pickled = pickle.dumps((guards, torch.ones(1, 3, 16, 16), plugin.Setting()))
    done = subprocess.run([sys.executable, "-c", UNPICKLE], input=pickled, capture_output=True)
    assert done.stdout.decode().strip() == "[6, 9, 15, 6] 7", done.stderr.decode()
