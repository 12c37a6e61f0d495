import json

import pytest
import torch
from click.testing import CliRunner
from helpers import archive

from meetsafe.cli import main
from meetsafe.papers.avila.models import Models
from meetsafe.papers.avila.results import Result
from meetsafe.papers.avila.scales import PAPER, SMOKE
from meetsafe.papers.base import Reproduction
from meetsafe.team import ALONE


def test_smoke_writes_every_table_and_a_rerun_computes_nothing(tmp_path):
    def run():
        words = ["reproduce", "bayesian-layers", "--scale", "smoke", "-o", str(tmp_path)]
        assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0
        files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/*")}
        return json.loads((tmp_path / "results.json").read_text()), files

    first = run()
    page, tables = (tmp_path / "report.html").read_text(), (tmp_path / "tables.md").read_text()
    assert all(words in page for words in ("Table B1", "Table B5", "Figure 4", "detect better"))
    assert "| Conv | Deterministic |" in tables
    assert "(3.86)" in tables
    assert len(first[0]["models"]) == 9
    assert all(any(a["success"]["count"] for a in m["attacks"]) for m in first[0]["models"])
    assert run() == first


def test_trained_models_are_measured_on_images_that_they_never_saw(command, fashion, tmp_path):
    small = fashion[0][:, :, ::4, ::4], fashion[1]
    archive(tmp_path / "seen.npz", small, slice(64))
    archive(tmp_path / "mnist-test.npz", small, slice(264))
    sizes = "--arch=vgg16", "--width=0.06", "--epochs=1"
    for name, more in {"Deterministic": [], "BLLRe": ["--bayesian=last"]}.items():
        command("train", tmp_path / "seen.npz", "-o", tmp_path / name, *sizes, *more)

    def run(**files):
        given = [w for kind, n in files.items() for w in ("--model", "mnist", kind, tmp_path / n)]
        places = f"--data-dir={tmp_path}", "-o", tmp_path / "out"
        return command("reproduce", "bayesian-layers", "--scale=smoke", *places, *given)

    assert "needs a network to be compared with" in run(BLLRe="BLLRe").stderr
    assert "has Bayesian layers; check its KIND" in run(Deterministic="BLLRe").stderr
    assert run(Deterministic="Deterministic", BLLRe="BLLRe").exit_code == 0
    plain, bayesian = json.loads((tmp_path / "out/results.json").read_text())["models"]
    assert plain["accuracy"]["total"] == 0.2 * (264 - 64)
    assert plain["deviation"] is None
    assert 0 < bayesian["deviation"] < 0.01


def test_the_folds_are_disjoint_and_in_the_papers_shares(tmp_path):
    scale = type(SMOKE)("smoke", (), SMOKE.training)
    job = Reproduction("paper", scale, tmp_path, tmp_path, torch.device("cpu"), 0, ALONE)
    hashes = [fold.hashes for fold in Models(job, "mnist").folds]
    assert [len(each) for each in hashes] == [3200, 640, 160]
    assert len(torch.cat(hashes).unique()) == 4000


def test_gaps_and_detection_by_hand():
    def cell(*distances):
        values = torch.tensor(distances).float()
        return {"Logits W": values, "margin": 0 * values}

    measured = {"held out": cell(*range(19), *range(19)), "clean": cell(1, 2, 3, 30)}
    result = Result(measured | {"pgd": cell(2.5, 17.5, 40), "cw": {}}, cost=1.0)
    assert result.gap("Logits W", "pgd") == pytest.approx(20 - 9)
    assert result.auroc("Logits W", "pgd")["value"] == pytest.approx((2 + 3 + 4) / 12)
    assert result.flagged("Logits W", "pgd")["count"] == 2
    assert (result.gap("Logits W", "cw"), result.auroc("Logits W", "cw")["value"]) == (None, None)


def test_the_paper_scale_has_the_papers_models():
    recipes = [PAPER.recipe(setup, 0) for setup in PAPER.setups]
    assert len(set(recipes)) == 14
    assert len(recipes) == 24
    assert {(r.width, r.epochs, r.batch_size) for r in recipes} == {(0.25, 30, 64)}
