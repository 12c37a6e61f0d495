import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ONE_THREAD, TORCHRUN

from meetsafe.papers.report import OUTPUTS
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
