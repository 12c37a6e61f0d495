import gc
import subprocess
import sys

import pytest
from helpers import fit, scorer_of

import meetsafe
from meetsafe.cli.startup import quick_imports
from meetsafe.data.geometry import to_picture
from meetsafe.models import assets
from meetsafe.models.classifier import core

SCRIPT = """
import sys
from meetsafe.cli.startup import quick_imports

with quick_imports():
    import timm, torchvision, meetsafe.api.guarding

slow = {"torch._dynamo", "torch._dynamo.utils", "scipy", "sklearn", "matplotlib", "pyarrow"}
print(sorted(slow & sys.modules.keys()))
print(sys.modules["torchvision.ops.roi_align"].is_compile_supported("meta"))
print(sys.modules["torch._dynamo.utils"].is_compile_supported("meta"))
print(sys.modules["torch"]._dynamo is sys.modules["torch._dynamo"])
"""


def test_slow_libraries_are_not_imported_until_they_are_needed():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "False", "False", "True"], done.stderr


def test_the_interpreter_is_left_as_it_was_even_after_an_error():
    finders = list(sys.meta_path)
    with pytest.raises(KeyError), quick_imports():
        raise KeyError
    assert (sys.meta_path, gc.isenabled(), gc.get_freeze_count()) == (finders, True, 0)


@pytest.mark.parametrize(
    ("count", "suffix", "frames", "copies"),
    [(16, "png", 1, 0), (17, "png", 1, 1), (1, "webp", 1, 0), (1, "GIF", 17, 1), (2, "tif", 9, 1)],
)
def test_a_faster_copy_is_made_only_for_enough_images(
    command, guard_file, model_name, fresh, tmp_path, monkeypatch, count, suffix, frames, copies
):
    made = []
    for number, images in enumerate(fresh[: count * frames].split(frames)):
        first, *others = map(to_picture, images)
        first.save(tmp_path / f"{number}.{suffix}", save_all=True, append_images=others)
    monkeypatch.setattr(core, "fastest_copy", lambda *arguments: made.append(arguments))
    result = command("scan", guard_file, tmp_path, "--model", model_name)
    assert (len(result.stdout.splitlines()), len(made)) == (count + 1, copies)


def test_a_remembered_model_is_not_probed_again_but_a_given_one_is(clean, tmp_path, monkeypatch):
    guard = fit(assets.SENTINEL, clean[:100], detector="squeezing")
    guard.save(path := tmp_path / "guard.safetensors")
    passes, run = [], core.Classifier.raw_output
    monkeypatch.setattr(core.Classifier, "raw_output", lambda *a: passes.append(1) or run(*a))
    for model, expected in [(None, 2), (assets.SENTINEL, 5)]:
        passes.clear()
        loaded = meetsafe.load(path, model)
        assert len(passes) == expected
        assert scorer_of(loaded).classifier.description == scorer_of(guard).classifier.description
