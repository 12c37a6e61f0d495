import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ONE_THREAD, TORCHRUN, archive

from meetsafe.papers.claims import Claim, Figure
from meetsafe.papers.report import OUTPUTS
from meetsafe.papers.stenhuis.claims import claims
from meetsafe.papers.stenhuis.results import Results
from meetsafe.papers.stenhuis.scales import PAPER, Setup
from meetsafe.support.storage import check_replaceable

PLUGIN = Path(__file__).parents[2] / "examples" / "plugin.py"
SMOKE = ["-m", "meetsafe", "--plugin", PLUGIN, "reproduce", "meetsafe", "--scale", "smoke", "-o"]


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    subprocess.run([sys.executable, *SMOKE, folder], env=ONE_THREAD, check=True)
    return folder


def test_the_report_has_every_table_with_ours_and_the_plugins_added(smoke):
    page, tables = (smoke / "report.html").read_text(), (smoke / "tables.md").read_text()
    assert all(f"Table {number}:" in page for number in range(1, 5))
    assert page.count("<figure>") == 5
    assert "smoke scale" in page
    assert all(claim["cells"] for claim in results_in(smoke)["claims"])
    assert "stand in for CIFAR-10" in page
    assert "| mahalanobis | default | energy |" in tables
    assert "| cifar10 | resnet50 | adaptive | best |" in tables
    cells = results_in(smoke)["cells"]
    assert {"random-fgsm", "perc-al", "cw-confident", "cw-white"} < {c["attack"] for c in cells}
    assert sum(cell["missed"]["total"] for cell in cells) > len(cells)


def test_a_killed_run_resumes_on_two_ranks_to_the_same_results(smoke, tmp_path):
    def finished():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/*.safetensors")}

    with subprocess.Popen([sys.executable, *SMOKE, tmp_path], env=ONE_THREAD) as process:
        while len(finished()) < 40 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    before = finished()
    assert not (tmp_path / "results.json").exists()
    subprocess.run([sys.executable, *TORCHRUN, *SMOKE, tmp_path], env=ONE_THREAD, check=True)
    assert before.items() < finished().items()
    assert results_in(tmp_path)["cells"] == results_in(smoke)["cells"]


@pytest.mark.parametrize("paper", ["meetsafe", "bayesian-layers"])
@pytest.mark.parametrize("name", ["report.html", "tables.md", "results.json"])
def test_a_users_file_is_refused_before_any_work(command, tmp_path, paper, name):
    (tmp_path / name).write_text("mine")
    result = command("reproduce", paper, "--scale", "smoke", "-o", tmp_path)
    assert result.exit_code == 2
    assert "will not be replaced" in " ".join(result.output.split())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_the_outputs_of_an_earlier_run_may_be_replaced(smoke):
    for name, kind in OUTPUTS.items():
        check_replaceable(smoke / name, kind)
        with pytest.raises(ValueError, match="will not be replaced"):
            check_replaceable(smoke / name, "HTML report")


@pytest.fixture
def given(command, model_name, fashion, tmp_path):
    archive(tmp_path / "stl10-test.npz", fashion, slice(130))

    def run(*words):
        sizes = "--scale=smoke", "--fitted=80", "--count=4", f"--data-dir={tmp_path}"
        words = (model_name if word == "NET" else word for word in words)
        return command("reproduce", "meetsafe", *sizes, "-o", tmp_path / "out", *words)

    return run


def test_a_trained_model_fills_its_own_rows_and_nothing_is_trained(given, tmp_path):
    result = given("--model", "stl10", "plain", "NET", "--detectors=meetsafe,i-defender")
    assert result.exit_code == 0, result.output
    found = results_in(tmp_path / "out")
    assert {(c["data"], c["regime"], c["detector"]) for c in found["cells"]} == {
        ("stl10", "plain", "meetsafe"),
        ("stl10", "plain", "i-defender"),
    }
    assert found["departures"][0] == "stl10 resnet50 plain is the model __init__.py:model."
    assert "(0.711)" in (tmp_path / "out" / "tables.md").read_text()
    cells = {claim["claim"]: claim["cells"] for claim in found["claims"]}
    assert cells["It detects better than I-Defender."] == 3
    assert cells["LRD detects better than LOF."] == 0
    # The paper has two plain cells in Table 3, one in Table 5, and two for the best regime.
    assert found["claims"][0]["cells"] == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model svhn plain NET", "the DATA of --model must be one of"),
        ("--model stl10 robust NET", "must be one of plain, al, rce"),
        ("--model stl10 al NET --model stl10 al NET", "give one --model"),
        ("--model stl10 al NET --model stl10/resnet50 al NET", "the same row"),
        ("--model stl10 al NET --weights stl10 rce w.pt", "goes with --model stl10 rce"),
        ("--model stl10 al NET --fitted 130", "lower --fitted"),
        ("--detectors meetsave", "unknown detector"),
    ],
)
def test_wrong_choices_are_refused(given, words, message):
    result = given(*words.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], "not tested"),
        ([0.9, 0.55], "upheld"),
        ([0.9, 0.55, 0.45], "undecided"),
        ([0.9, 0.1], "mixed"),
        ([0.1, 0.55], "contradicted"),
        # Two standard errors are enough for one cell, but not for one of several.
        ([0.7], "upheld"),
        ([0.7, 0.7], "undecided"),
    ],
)
def test_a_verdict_follows_from_the_cells(values, expected):
    cells = [Figure(value, 0.1) for value in values]
    assert Claim("", "", cells, 0.5).record()["verdict"] == expected
    mirrored = [Figure(1 - value, 0.1) for value in values]
    assert Claim("", "", mirrored, 0.5, below=True).record()["verdict"] == expected


@pytest.mark.parametrize(("caught", "expected"), [(900, "upheld"), (300, "contradicted")])
def test_the_claimed_lead_is_over_the_best_baseline(caught, expected):
    def catching(count):
        clean, attacked = (verdict([i < n for i in range(1000)], [1] * 1000) for n in (100, count))
        return {"clean": clean, "cw-white": attacked}

    setup, counts = Setup("d", "m", "rce"), {"meetsafe": caught, "lrd": 0, "squeezing": 400}
    model = {"dead_gradients": torch.zeros(1), "layer_utilities": torch.ones(1)}
    results = Results({setup: model}, {(setup, name): catching(n) for name, n in counts.items()})
    (lead,) = (claim.record() for claim in claims(results) if "8.1 points" in claim.text)
    assert (lead["verdict"], lead["mean"]) == (expected, pytest.approx((caught - 400) / 2000))


def verdict(flagged, wrong):
    return {"flagged": torch.tensor(flagged).bool(), "wrong": torch.tensor(wrong).bool()}


def test_the_papers_measures_by_hand():
    al, rce = Setup("d", "m", "al"), Setup("d", "m", "rce")
    clean, attacked = verdict([1, 0, 0, 0], [0, 0, 0, 1]), verdict([1, 0, 0, 0], [1, 1, 0, 1])
    verdicts = {"clean": clean, "deepfool": attacked, "cw-white": attacked}
    better = verdicts | {"deepfool": verdict([1, 1, 1, 0], [1, 1, 1, 1])}
    results = Results(verdicts={(al, "x"): verdicts, (rce, "x"): better})
    assert results.accuracy(al, "x", "deepfool") == (0.25 + 0.75) / 2
    assert results.accuracy(al, "x", "cw-white") == (0.5 + 0.75) / 2
    assert results.accuracy(Setup("d", "m", "best"), "x", "deepfool") == 0.75
    assert results.worst_miss(al, "x") == (0.5, "deepfool")


def test_the_paper_scale_has_the_papers_models():
    recipes = [PAPER.recipe(setup, 0) for setup in PAPER.setups]
    assert len(recipes) == 15
    assert {(r.width, r.epochs, r.batch_size, r.learning_rate) for r in recipes} == {
        (1, 150, 256, 0.01)
    }
