import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pytest
from helpers import write_folder

import meetsafe
from meetsafe.auditing.trials import EFFORTS
from meetsafe.bayes.posteriors import POSTERIORS
from meetsafe.bayes.priors import PRIORS
from meetsafe.cli.settings import typed_settings
from meetsafe.data import published
from meetsafe.extend import ATTACKS, DETECTORS
from meetsafe.models.architectures import BODIES
from meetsafe.papers.avila import scales as avila
from meetsafe.papers.stenhuis import scales as stenhuis
from meetsafe.support import choices
from meetsafe.support.registry import Registry


@dataclass
class Annotated:
    key: str = ""
    layer: str | int | Sequence[str | int] = ()
    on: bool = False
    rate: float = 0.1
    limit: int | None = None
    sizes: tuple[int, ...] = ()
    mode: Literal["1", "True"] = "1"
    quoted: "list[str] | None" = None


PLUGINS = Registry(
    "detector",
    {"annotated": Annotated, "bare": lambda key="", on=False, count=1, free=None: None},
)


@pytest.mark.parametrize(
    ("name", "option", "text", "expected"),
    [
        *(
            (name, option, text, text)
            for name, option in [("bayes", "key"), ("bare", "key"), ("annotated", "key")]
            for text in ["0", "1.10", "1e3", "true", "Null", '["A"]', "007"]
        ),
        *(("lid", "layer", text, text) for text in ["1.10", "1e3", "true", "Stage1"]),
        ("lid", "layer", '["Stage1", 1.10, true]', ["Stage1", "1.10", "true"]),
        ("lid", "layer", "[Stage1,1.10]", ["Stage1", "1.10"]),
        ("lid", "units", "3", 3),
        ("annotated", "layer", "01", "01"),
        ("annotated", "on", "True", True),
        ("annotated", "rate", "1e-3", 0.001),
        ("annotated", "rate", "5", 5),
        ("annotated", "limit", "None", None),
        ("annotated", "sizes", "[1, 2]", (1, 2)),
        ("annotated", "sizes", "3", (3,)),
        ("annotated", "mode", "True", "True"),
        ("annotated", "quoted", "[1.10]", ["1.10"]),
        ("bare", "on", "false", False),
        ("bare", "count", "2", 2),
        ("bare", "free", '["A", 1]', ["A", 1]),
    ],
)
def test_a_setting_takes_its_options_declared_type(name, option, text, expected):
    registry = PLUGINS if name in PLUGINS else DETECTORS
    assert repr(typed_settings(registry, name, {option: text})[option]) == repr(expected)


@pytest.mark.parametrize(("option", "text"), [("steps", "1.5"), ("random_start", "1")])
def test_a_setting_of_the_wrong_type_is_refused(option, text):
    with pytest.raises(ValueError, match=f"{option} must be .*, not '{text}'"):
        typed_settings(ATTACKS, "pgd", {option: text})


def test_fit_passes_settings_on_as_they_were_written(command, tmp_path, monkeypatch):
    def stop(*arguments, key, layer, margin, **options):
        raise ValueError(repr((key, layer, margin)))

    monkeypatch.setattr(meetsafe, "fit", stop, raising=False)
    settings = ["--set=key=1E3", '--set=layer=["Stage1"]', "--set=margin=False"]
    result = command("fit", "m", tmp_path, "-o", tmp_path / "g", "--detector=bayes", *settings)
    assert "('1E3', ['Stage1'], False)" in result.stderr


@pytest.mark.parametrize(("words", "registry"), [("fit", DETECTORS), ("attack", ATTACKS)])
def test_help_lists_every_name_with_those_of_plugins(command, words, registry, tmp_path):
    (plugin := tmp_path / "p.py").write_text(
        "from meetsafe.extend import *\nDETECTORS['mine'] = ATTACKS['mine'] = print"
    )
    try:
        shown = "".join(command("--plugin", plugin, words, "--help").stdout.split())
        assert registry.added == ["mine"]
        assert ",".join(registry) in shown
    finally:
        del DETECTORS["mine"], ATTACKS["mine"]


def test_the_commands_offer_exactly_what_the_library_has():
    for offered, known in [
        (choices.EFFORTS, EFFORTS),
        ([*choices.ARCHITECTURES, "sentinel"], BODIES),
        (choices.DATA_SETS, [*published.TORCHVISION, "tiny-imagenet"]),
        (choices.POSTERIORS, POSTERIORS),
        (choices.PRIORS, PRIORS),
        (choices.SCALES, avila.SCALES),
        (choices.SCALES, stenhuis.SCALES),
    ]:
        assert set(offered) == set(known)


def test_a_new_process_opens_a_guard_whose_detector_it_has_not_imported(
    guards, model_name, fresh, tmp_path
):
    guards["mahalanobis"].save(path := tmp_path / "guard")
    words = ["scan", path, *write_folder(tmp_path, fresh[:1]), "--model", model_name]
    done = subprocess.run([sys.executable, "-m", "meetsafe", *words], capture_output=True)
    assert b"Errors: 0" in done.stderr


@pytest.mark.parametrize(("words", "passed"), [([], {}), (["--force"], {"force": True})])
def test_recalibrate_passes_force_on(
    command, guard_file, model_name, tmp_path, monkeypatch, words, passed
):
    calls = []
    monkeypatch.setattr(
        meetsafe.Guard, "recalibrate", lambda self, *_, **more: calls.append(more) or self
    )
    command(
        "recalibrate", guard_file, tmp_path, "-o", tmp_path / "g", "--model", model_name, *words
    )
    assert calls == [passed]
