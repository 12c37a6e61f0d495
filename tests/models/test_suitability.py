import pytest
import timm
import torch
import torchvision
import transformers
from helpers import Wrapped, classifier_of, colour_net, fit, picture, smooth_images
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning

pytestmark = pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")

IMAGES = smooth_images(60, size=(32, 32))
normalise = torchvision.transforms.Normalize((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))


def timm_net(name="test_resnet", **options):
    torch.manual_seed(0)
    config = {"mean": normalise.mean, "std": normalise.std}
    options = {"num_classes": 5, "pretrained_cfg_overlay": config} | options
    return timm.create_model(name, **options).eval()


def with_head(net, name, head):
    net.set_submodule(name, head)
    return net


def test_a_timm_module_is_normalised_as_it_says_and_the_guard_remembers(tmp_path):
    net = timm_net()
    with pytest.warns(MeetSafeWarning, match="pretrained_cfg, on images of 32x32"):
        fit(net, IMAGES).save(tmp_path / "auto")
    fit(net, IMAGES, mean=0, std=1).save(tmp_path / "plain")
    for name, inputs in [("auto", normalise(IMAGES)), ("plain", IMAGES)]:
        found = meetsafe.load(tmp_path / name, net, exact=True)(IMAGES).logits
        assert torch.allclose(found, net(inputs), atol=1e-6)


def test_a_timm_module_from_a_file_brings_its_resize_and_crop(tmp_path):
    (tmp_path / "net.py").write_text("import timm\ndef f(): return timm.create_model('test_vit')")
    photos = [smooth_images(1, size=size)[0] for size in [(300, 421), (200, 170)]]
    classifier = classifier_of(f"{tmp_path}/net.py:f", photos, device="cpu")
    net = classifier.model.module.eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    found = classifier(classifier.geometry.conform(photos[0])[None])
    assert torch.allclose(found, net(transform(picture(photos[0]))[None]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "given", "size", "expected"),
    [
        ("test_resnet", (32, 32), None, (32, 32)),
        ("test_resnet", (480, 640), None, (160, 160)),
        ("test_resnet", (480, 640), 64, (64, 64)),
        ("test_vit", (32, 32), None, (160, 160)),
    ],
)
def test_the_size_of_a_timm_module(name, given, size, expected):
    net = timm_net(name, **({"dynamic_img_size": False} if name == "test_vit" else {}))
    classifier = classifier_of(net, smooth_images(2, size=given), size=size)
    assert classifier.geometry.shape[1:] == expected


def test_timm_models_inside_others_are_normalised_exactly_once():
    net, hooked = timm_net(), timm_net()
    hooked.register_forward_pre_hook(lambda module, inputs: normalise(inputs[0]))
    stem = with_head(timm_net(), "conv1", nn.Sequential(normalise, net.conv1))
    for module in (nn.Sequential(normalise, net), Wrapped(net, lambda z: z), hooked, stem):
        found = classifier_of(module, IMAGES)(IMAGES)
        assert torch.allclose(found, net(normalise(IMAGES)), atol=1e-6)


def test_a_grey_timm_model_is_not_given_colour_statistics():
    net = timm_net(in_chans=1)
    with pytest.warns(MeetSafeWarning, match="not for 1 channels"):
        assert torch.equal(classifier_of(net, IMAGES[:, :1])(IMAGES[:, :1]), net(IMAGES[:, :1]))


def small_vit(kind, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.ViTConfig(image_size=32, **sizes, **options))


HEADLESS = {
    "timm resnet": lambda: timm_net(num_classes=0),
    "timm vit": lambda: timm_net("test_vit", num_classes=0),
    "timm convnext": lambda: timm_net("test_convnext", num_classes=0),
    "timm mobilenet": lambda: timm_net("mobilenetv3_small_050", num_classes=0),
    "timm distilled": lambda: timm_net("levit_128s", num_classes=0, img_size=32),
    "wrapped": lambda: nn.Sequential(normalise, timm_net(num_classes=0)),
    "identity": lambda: with_head(timm_net(), "fc", nn.Identity()),
    "hidden layer": lambda: with_head(
        torchvision.models.mobilenet_v3_small(), "classifier.3", nn.Identity()
    ),
    "cut off": lambda: nn.Sequential(*list(torchvision.models.resnet18().children())[:-1]),
    "pooler": lambda: small_vit(transformers.ViTModel),
}


@pytest.mark.parametrize("kind", HEADLESS)
def test_a_headless_model_is_refused(kind):
    with pytest.raises(ValueError, match=r"no classification head.*trained head"):
        fit(HEADLESS[kind](), IMAGES)


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_head(timm_net(num_classes=0), "fc", nn.Linear(96, 5)),
        lambda: nn.Sequential(timm_net(num_classes=0), nn.Linear(96, 5)),
        lambda: with_head(timm_net(), "fc", nn.Sequential(nn.Linear(96, 5), nn.Identity())),
        lambda: timm_net("test_byobnet"),
        lambda: timm_net("dla46_c"),
        lambda: torchvision.models.squeezenet1_1(num_classes=5),
        lambda: nn.Sequential(colour_net(5), nn.BatchNorm1d(5)),
        lambda: Wrapped(colour_net(5), lambda z: z * z.sigmoid()),
        lambda: Wrapped(colour_net(5), lambda z: z.sigmoid().softmax(1)),
    ],
)
def test_unusual_heads_are_accepted(build):
    assert classifier_of(build(), IMAGES).classes.count == 5


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(colour_net(), nn.Sigmoid()),
        lambda: Wrapped(colour_net(2), lambda z: {"scores": 1.0 * torch.sigmoid(z)}),
        lambda: Wrapped(colour_net(), lambda z: (z + torch.randn_like(z)).sigmoid()),
        lambda: torch.jit.script(nn.Sequential(colour_net(), nn.Sigmoid())),
        lambda: small_vit(
            transformers.ViTForImageClassification, problem_type="multi_label_classification"
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_independent_sigmoids_are_refused(build):
    with pytest.raises(ValueError, match=r"independent labels.*one label"):
        fit(build(), IMAGES)


def test_a_model_that_wants_0_to_255_is_refused_until_it_gets_that(model, clean):
    net = nn.Sequential(Wrapped(nn.Identity(), lambda images: images / 255), model)
    with pytest.raises(ValueError, match=r"hardly vary.*mean 0 and std 0\.00392157"):
        fit(net, clean[:60])
    guard = fit(net, clean[:60], mean=0, std=0.00392157)
    assert torch.equal(guard(clean[:60]).label, model(clean[:60]).argmax(1))


def test_mean_and_std_given_in_grey_levels_are_refused(model, clean):
    net = nn.Sequential(Wrapped(nn.Identity(), lambda images: images * 0.2 + 0.4), model)
    with pytest.raises(ValueError, match=r"hardly vary.*mean 0\.4 and std 0\.2\."):
        fit(net, clean[:60], mean=102, std=51)


def test_small_logits_and_images_of_one_class_are_not_refused(model, correct):
    images, labels = correct
    for scale in (1, 0.02):
        net = Wrapped(model, lambda z, scale=scale: z * scale)
        for chosen in (images, images[labels == 1], images[:1].expand(20, -1, -1, -1)):
            assert classifier_of(net, chosen).classes.count == 10
