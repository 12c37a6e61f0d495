"""Float32 is not rounded while a guard works, and the user's flags come back afterwards."""

import threading

import pytest
import torch
from helpers import colour_net, fit, smooth_images
from torch import backends

import meetsafe
from meetsafe.attacks.budget import Budget
from meetsafe.models.classifier import plain_mode
from meetsafe.sentinels.certificate import Certifier

IMAGES = smooth_images(60, size=(8, 8))
NEW = [backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul]
NEW += [backends.cudnn.rnn, backends.cudnn, backends.mkldnn, backends]
OLD = [
    lambda: backends.cudnn.allow_tf32,
    lambda: backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
]
OFF = ["ieee"] * len(NEW) + [False, False, "highest"]
SETTINGS = {
    "default": [],
    "old off": [(backends.cudnn, "allow_tf32", False)],
    "old on": [(backends.cuda.matmul, "allow_tf32", True)],
    "new off": [(backends.cudnn.conv, "fp32_precision", "ieee")],
    "new on": [(backends, "fp32_precision", "tf32")],
    "cpu": [(backends.mkldnn.matmul, "fp32_precision", "bf16")],
    "mixed": [
        (backends.cudnn, "allow_tf32", False),
        (backends.cudnn.conv, "fp32_precision", "tf32"),
        (backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
}


def flags():
    def read(flag):
        try:
            return flag()
        except RuntimeError:
            return "mixed"

    return [each.fp32_precision for each in NEW] + [read(flag) for flag in OLD]


@pytest.fixture(autouse=True)
def restore_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    for each in NEW:
        each.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("setting", [*SETTINGS, "medium"])
def test_fitting_judging_and_certifying(setting):
    if setting == "medium":
        torch.set_float32_matmul_precision(setting)
    for change in SETTINGS.get(setting, ()):
        setattr(*change)
    model, before, seen = colour_net(), flags(), []
    model.register_forward_pre_hook(lambda *_: seen.append(flags()))
    fit(model, IMAGES)(IMAGES[:2])
    certifier = Certifier.of(lambda images, _: model(images), 0.5, 0.0, Budget("l2", 0.01))
    certifier.holds(IMAGES[0], 0, torch.Generator(), 500)
    assert seen
    assert all(each == OFF for each in seen)
    assert flags() == before


def test_export_with_mixed_flags(tmp_path):
    for change in SETTINGS["new on"] + SETTINGS["mixed"]:
        setattr(*change)
    before = flags()
    meetsafe.export(fit(colour_net(), IMAGES, detector="mahalanobis"), tmp_path / "guard.onnx")
    assert flags() == before


def test_flags_still_follow_their_parent_afterwards():
    backends.fp32_precision = "tf32"
    with plain_mode():
        pass
    backends.fp32_precision = "ieee"
    assert {each.fp32_precision for each in NEW} == {"ieee"}


def test_the_last_thread_to_leave_restores_the_flags():
    before, entered, may_leave = flags(), threading.Event(), threading.Event()

    def stay():
        with plain_mode():
            entered.set()
            may_leave.wait(20)

    with plain_mode():
        (thread := threading.Thread(target=stay)).start()
        entered.wait(20)
    meanwhile = flags()
    may_leave.set()
    thread.join()
    assert (meanwhile, flags()) == (OFF, before)
