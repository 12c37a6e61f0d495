import copy
import json
import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import Wrapped, classifier_of, colour_net, fit, scorer_of, smooth_images
from onnx import TensorProto, helper
from onnxruntime import quantization
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.models.names import resolve_model
from meetsafe.models.onnx import loading

pytestmark = pytest.mark.filterwarnings(
    "ignore::meetsafe.MeetSafeWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

IMAGES = smooth_images(60)
BYTES = (IMAGES * 255).round().byte().permute(0, 2, 3, 1).contiguous()


def net(classes=4):
    """A model whose logits are large enough for its softmax to round to 0 and 1."""
    module = colour_net(classes)
    module[3] = nn.AvgPool2d(3)
    module[-1].weight.data *= 2000
    module[-1].bias.data -= module(IMAGES).mean(0).detach()
    return module


def before(step, module):
    return nn.Sequential(Wrapped(nn.Identity(), step), module)


def from_bytes(module):
    return before(lambda x: x.float().permute(0, 3, 1, 2) / 255, module)


def written(path, module, example=IMAGES[:1], free=(0,), **metadata):
    axes = {"x": {axis: f"axis{axis}" for axis in free}}
    torch.onnx.export(module, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    helper.set_model_props(model := onnx.load(path), metadata)
    onnx.save(model, path)
    return path


def quantised(folder, kind):
    source, target = written(folder / "float.onnx", Wrapped(net(), softmax)), folder / "int8.onnx"
    if kind == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
        return target

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": IMAGES.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(source, target, Reader(), quantization.QuantFormat[kind])
    return target


def softmax(logits):
    return logits.softmax(1)


def gradient(model):
    leaf = IMAGES[:5].clone().requires_grad_()
    return torch.autograd.grad(model(leaf)[:, 0].sum(), leaf)[0]


def close(found, expected, tolerance=1e-4):
    return (found - expected).abs().max() <= tolerance * expected.abs().max()


FORMS = {
    "plain": lambda path: written(path, net()),
    "one image": lambda path: written(path, Wrapped(net(), lambda z: z.view(1, -1)), free=()),
    "four images": lambda path: written(path, net(), IMAGES[:4], free=()),
    "softmax": lambda path: written(path, Wrapped(net(), softmax)),
    "label first": lambda path: written(path, Wrapped(net(), lambda z: (z.argmax(1), softmax(z)))),
    "both": lambda path: written(path, Wrapped(net(), lambda z: (softmax(z), z))),
    "channels last": lambda path: written(
        path, before(lambda x: x.permute(0, 3, 1, 2), net()), IMAGES[:1].permute(0, 2, 3, 1)
    ),
    "uint8": lambda path: written(path, from_bytes(net()), BYTES[:1]),
    "float16": lambda path: written(path, net().half(), IMAGES[:1].half()),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_onnx_model_has_the_logits_and_gradients_of_its_source(tmp_path, form):
    classifier = classifier_of(FORMS[form](tmp_path / "m.onnx"), smooth_images(2, size=(40, 50)))
    tolerance = 0.05 if form == "float16" else 1e-4
    assert classifier.geometry.shape == (3, 16, 16)
    assert classifier.model.batch_limits[1] > len(IMAGES)
    assert close(classifier(IMAGES), net()(IMAGES), tolerance)
    assert close(gradient(classifier), gradient(net()), 5 * tolerance)
    assert classifier.description.head_input != "logits"


def test_a_free_size_comes_from_the_images(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = smooth_images(2, size=(20, 30))
    classifier = classifier_of(written(tmp_path / "m.onnx", module, free=(0, 1, 2, 3)), images)
    assert classifier.has_gradients
    assert close(classifier(images), module(images))


def test_grey_images_without_a_channel_axis(tmp_path):
    module, grey = nn.Sequential(nn.Flatten(), nn.Linear(256, 3)), IMAGES[:, :1]
    path = written(tmp_path / "m.onnx", module, grey[:1, 0])
    assert close(classifier_of(path, grey)(grey), module(grey))


def test_a_batch_size_that_cannot_be_freed_is_kept(tmp_path):
    pinned = Wrapped(net(), lambda z: torch.cat([z, torch.zeros(1, 1)], 1))
    guard = fit(written(tmp_path / "m.onnx", pinned, free=()), IMAGES)
    assert close(guard(IMAGES[:7]).logits[:, :4], net()(IMAGES[:7]), 1e-3)
    with pytest.raises(ValueError, match="only one batch size"):
        meetsafe.export(guard, tmp_path / "guard.onnx")


def test_one_sigmoid_is_two_classes_and_several_are_refused(tmp_path):
    path = written(tmp_path / "m.onnx", Wrapped(net(1), torch.sigmoid))
    assert close(classifier_of(path, IMAGES)(IMAGES)[:, 1:], net(1)(IMAGES))
    with pytest.raises(ValueError, match="4 independent labels"):
        classifier_of(written(path, Wrapped(net(), torch.sigmoid)), IMAGES)


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_model_runs_as_it_is_deployed(tmp_path, kind):
    session = onnxruntime.InferenceSession(path := quantised(tmp_path, kind))
    expected = [session.run(None, {"x": image[None].numpy()})[0][0] for image in IMAGES]
    if kind == "QDQ":
        classifier = classifier_of(path, IMAGES)
        found, true = (gradient(each).flatten(1) for each in (classifier, net()))
        assert nn.functional.cosine_similarity(found, true).min() > 0.9
        assert torch.equal(classifier(IMAGES.clone().requires_grad_()), classifier(IMAGES))
    else:
        with pytest.warns(MeetSafeWarning, match="quantised.*no gradients.*square and transfer"):
            classifier = classifier_of(path, IMAGES)
        assert not classifier.has_gradients
    assert np.allclose(classifier(IMAGES).softmax(1), np.stack(expected), atol=0.01)
    # The logits were not recovered from probabilities, which are rounded to 0.
    assert close(classifier(IMAGES), net()(IMAGES), 0.3)


def test_a_model_without_gradients_is_guarded_exported_and_attacked_without_them(tmp_path):
    fit(quantised(tmp_path, "QOperator"), IMAGES).save(tmp_path / "guard")
    guard, images = meetsafe.load(tmp_path / "guard"), smooth_images(4, seed=1)
    assert torch.equal(pickle.loads(pickle.dumps(guard))(images).score, guard(images).score)
    with pytest.raises(ValueError, match=r"pgd needs gradients.*square"):
        meetsafe.attack(guard, images, method="pgd", eps=0.2)
    for options in [{"method": "square", "steps": 50}, {"method": "transfer", "source": net()}]:
        assert meetsafe.attack(tmp_path / "int8.onnx", images, eps=0.2, **options).success.any()
    with pytest.warns(MeetSafeWarning, match="rests on Square"), pytest.raises(ValueError):
        meetsafe.audit(guard, IMAGES, eps=0.2)  # It stops early, since it was fitted on these.
    meetsafe.export(guard, tmp_path / "guard.onnx")
    label = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(
        ["label"], {"images": images.numpy()}
    )
    assert label[0].tolist() == guard(images).label.tolist()
    with pytest.raises(ValueError, match="an exported guard"):
        resolve_model(tmp_path / "guard.onnx")


def test_a_wrong_conversion_is_not_used_and_the_guard_still_opens(tmp_path, monkeypatch):
    guard = fit(written(tmp_path / "m.onnx", net()), IMAGES)
    guard.save(tmp_path / "guard")
    monkeypatch.setattr(loading, "converted", lambda model: Wrapped(net(), lambda z: 1.01 * z))
    opened = meetsafe.load(tmp_path / "guard")
    assert "gives other logits" in scorer_of(opened).classifier.model.no_gradients
    assert close(opened(IMAGES).score, guard(IMAGES).score, 1e-2)
    written(tmp_path / "m.onnx", net(5))
    with pytest.raises(ValueError, match="fitted on another model"):
        meetsafe.load(tmp_path / "guard")


def test_an_operator_that_blocks_gradients_is_reported(tmp_path):
    path = written(tmp_path / "m.onnx", before(lambda x: (8 * x).floor() / 8, net()))
    assert "blocks gradients" in resolve_model(path).no_gradients


def test_an_operator_of_another_domain_never_reaches_the_converter(tmp_path, monkeypatch):
    model = onnx.load(path := written(tmp_path / "m.onnx", net()))
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.op_type, relu.domain = "Gelu", "com.microsoft"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    monkeypatch.delattr(loading, "converted")
    assert "Gelu is not a standard one" in resolve_model(path).no_gradients


def test_external_data_is_read_from_the_models_folder_only(tmp_path):
    model = onnx.load(written(tmp_path / "whole.onnx", net()))
    (tmp_path / "inner").mkdir()
    path = tmp_path / "inner" / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    fit(tmp_path / "whole.onnx", IMAGES).save(tmp_path / "guard")
    assert close(meetsafe.load(tmp_path / "guard", path)(IMAGES).logits, net()(IMAGES), 1e-3)
    path.with_name("m.data").rename(tmp_path / "m.data")
    with pytest.raises(ValueError, match=r"external data file.*same folder"):
        resolve_model(path)
    outside = copy.deepcopy(onnx.load(path, load_external_data=False))
    for tensor in outside.graph.initializer:
        tensor.external_data[0].value = "../m.data"
    path.write_bytes(outside.SerializeToString())
    with pytest.raises(ValueError, match="external data file"):
        resolve_model(path)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"names": "{0: 'a', 1: 'b', 3: 'd', 2: 'c'}"}, list("abcd")),
        ({"id2label": json.dumps(dict(enumerate("abcé")))}, list("abcé")),
        ({"class_names": json.dumps(list("abcd"))}, list("abcd")),
        ({"Labels": "a, b, c, d"}, list("abcd")),
        ({"labels": "a, x\nb\nc\nd\n"}, ["a, x", *"bcd"]),
        ({"names": str({index: f"class{index}" for index in range(4)})}, None),
        ({"names": "a,b"}, None),
        ({"names": "[open('x', 'w')]"}, None),
        ({}, None),
    ],
)
def test_class_names_come_from_the_metadata(tmp_path, metadata, expected):
    path = written(tmp_path / "m.onnx", net(), **metadata)
    assert classifier_of(path, IMAGES[:1]).classes.names == expected


def test_bad_files_are_named(tmp_path, monkeypatch):
    path = written(tmp_path / "m.onnx", net())
    with pytest.raises(ValueError, match="holds its own weights"):
        resolve_model(path, weights=path)
    whole, model = path.read_bytes(), onnx.load(path)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    contents = {"empty": b"", "cut short": whole[:300], "float or uint8": model.SerializeToString()}
    for message, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"m\.onnx: .*{message}"):
            resolve_model(path)
    monkeypatch.setitem(sys.modules, "meetsafe.models.onnx.loading", None)
    with pytest.raises(ValueError, match=r"\[onnx\] extra"):
        resolve_model(path)
