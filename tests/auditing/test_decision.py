import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import meetsafe
from meetsafe.auditing.findings import concluded
from meetsafe.auditing.stopping import Looks
from meetsafe.cli import main
from meetsafe.ops.rates import rate_of

RELEASED = Path(__file__).with_name("released") / "report.json"
DRAWN = {"decision", "gate", "recommendation", "verdict", "next_steps"}


def report_with(count, total, limit=None, **changes):
    """Return the conclusions from a report in which every attacker evades on `count` images."""
    whole = meetsafe.Report.load(RELEASED).to_dict() | {"masked_gradients": False}
    whole["evasion"] = dict.fromkeys(whole["evasion"], rate_of(count, total))
    whole["clean"]["false_alarms"] = rate_of(5, 100)
    for key, change in changes.items():
        whole[key] = whole[key] | change if isinstance(change, dict) else change
    return concluded({key: whole[key] for key in whole.keys() - DRAWN}, "0", limit)


def steps_of(report):
    return {step["name"]: step for step in report["next_steps"]}


@pytest.mark.parametrize("truth", [0.03, 0.2, 0.5])
def test_the_intervals_of_all_looks_hold_at_once(truth):
    def ever_wrong(looks):
        ends = [span.stop for span in looks.rounds]
        counts = (np.random.default_rng(0).random((4000, looks.total)) < truth).cumsum(1)
        wrong = np.zeros(4000, bool)
        for done in ends:
            rates = [looks.rate(count, done) for count in range(done + 1)]
            misses = np.array([not each["low"] <= truth <= each["high"] for each in rates])
            wrong |= misses[counts[:, done - 1]]
        return wrong.mean()

    # Ordinary intervals fail the same simulation.
    assert ever_wrong(Looks(400, 12, may_stop=True)) < 0.05 < ever_wrong(Looks(400, 12, False))


@pytest.mark.parametrize(
    ("count", "total", "grade", "colour", "advice"),
    [
        (0, 12, "inconclusive", "grey", "Do not decide yet"),
        (0, 36, "holds", "green", "Ship it against"),
        (5, 100, "inconclusive", "grey", "Do not decide yet"),
        (30, 100, "holds in part", "amber", "Ship it only"),
        (55, 100, "inconclusive", "grey", "Do not decide yet"),
        (11, 12, "does not hold", "red", "Do not ship"),
    ],
)
def test_a_grade_needs_its_whole_interval(count, total, grade, colour, advice):
    report = report_with(count, total)
    decision = report["decision"]["worst_case"]
    assert (decision["grade"], decision["colour"]) == (grade, colour)
    assert report["recommendation"].startswith(advice)
    assert (decision["images_needed"] is None) == (grade != "inconclusive")
    if needed := decision["images_needed"]:
        settled = report_with(round(needed * count / total), needed)
        assert settled["decision"]["worst_case"]["grade"] != "inconclusive"
        assert f"--count {needed}" in steps_of(report)["more_images"]["commands"][0]


@pytest.mark.parametrize(("count", "grade"), [(0, "holds"), (30, "holds in part")])
def test_visible_changes_that_evade_limit_the_verdict(count, grade):
    report = report_with(0, 100, evasion={"beyond_budget": rate_of(count, 100)})
    *within, beyond = (each["headline"] for each in report["decision"].values())
    limited = ["holds, but only within l-infinity 8/255" in line for line in within]
    assert limited == [count > 0] * 2
    assert f"patches and rotations, the guard {grade}:" in beyond


def test_the_images_needed_follow_the_rule_for_no_events():
    # 0.9 ** n falls under 2.5% at n = 36.
    assert 36 <= report_with(0, 12)["decision"]["unaware"]["images_needed"] <= 38
    assert report_with(50, 100)["decision"]["unaware"]["images_needed"] is None


@pytest.mark.parametrize(
    ("count", "total", "changes", "result"),
    [
        (0, 12, {}, "inconclusive"),
        (10, 100, {}, "passed"),
        (30, 100, {}, "failed"),
        (10, 100, {"masked_gradients": True}, "unproven"),
        (10, 100, {"guard": {"gradients": False}}, "unproven"),
    ],
)
def test_a_limit_passes_only_when_it_is_shown(count, total, changes, result):
    report = meetsafe.Report(report_with(count, total, 0.2, **changes))
    assert (report.to_dict()["gate"]["result"], report.passed) == (result, result == "passed")
    assert repr(report).startswith("Ship") == report.passed


def test_the_sentinel_alone_is_advised_only_if_it_answers_as_many_clean_images():
    def advised(lost, evaded=10):
        alone = {"evasion": rate_of(evaded, 100), "guard_evasion": rate_of(30, 100)}
        alone["no_right_answer"] = rate_of(lost, 100)
        clean = {"no_right_answer": rate_of(12, 100)}
        return list(steps_of(report_with(30, 100, sentinel_alone=alone, clean=clean)))

    assert advised(12) == ["harden_longer", "sentinel_alone"]
    assert advised(13) == advised(12, evaded=29) == ["harden_longer"]
    assert steps_of(report_with(0, 100)) == {}
    assert list(steps_of(report_with(99, 100, guard={"sentinel": False}))) == ["harden"]


def test_every_command_survives_a_shell_and_names_real_options():
    guard, images, model = "-a b.safetensors", "it's $(here)", "net.py:build; rm x"
    rates = [
        {"alarm_rate": rate, "unaware": rate_of(count, 100), "adaptive": None}
        for rate, count in [(0.1, 30), (0.2, 12)]
    ]
    report = report_with(
        45,
        100,
        inputs={"guard": [guard], "images": [images], "model": [model], "weights": ["w `x`.pt"]},
        guard={"gradients": False},
        clean={"false_alarms": rate_of(50, 100)},
        masked_gradients=True,
        alarm_rates=rates,
    )
    steps = steps_of(report)
    assert len(steps) == 6
    assert "At 20%, evasion falls from 30% to 12%" in steps["raise_alarm_rate"]["reason"]
    for command in (line for step in steps.values() for line in step["commands"]):
        _, name, *words = shlex.split(command)
        known = {flag for option in main.get_command(None, name).params for flag in option.opts}
        assert {word for word in words if word.startswith("-")} <= known
        assert words[0] in {f"./{guard}", model}
        assert words[words.index("--weights") + 1] == "w `x`.pt"
        assert (images in words) == (name == "audit")


def contains(new, old):
    if isinstance(old, dict):
        return all(contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def test_a_released_report_opens_whole(tmp_path):
    old, report = json.loads(RELEASED.read_text()), meetsafe.Report.load(RELEASED)
    new = report.to_dict()
    assert (old.pop("format_version"), new["format_version"]) == (1, 2)
    for before, after in zip(old.pop("checks"), new["checks"], strict=True):
        assert (before["name"], before["detail"]) == (after["name"], after["detail"])
        assert after["passed"] is (None if "held" in before["detail"] else before["passed"])
    assert contains(new, old)
    assert report.evasion == old["evasion"]["worst_case"]["value"]
    assert "Inconclusive" in report.to_html()
    report.save(tmp_path / "new.json")
    assert meetsafe.Report.load(tmp_path / "new.json").to_dict() == new


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 3, "evasion": {}}', "newer than this release"),
        ('{"format_version": 2}', "not a JSON report"),
        ("<!doctype html>", "not a JSON report"),
        ("3", "not a JSON report"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (path := tmp_path / "r.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        meetsafe.Report.load(path)
