"""The manual's examples, on a small model and with less effort than they ask for."""

import re
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import uvicorn
from helpers import archive, write_folder

import meetsafe
from meetsafe.attacks.adaptive import Adaptive
from meetsafe.auditing.trials import EFFORTS, Effort
from meetsafe.cli import main
from meetsafe.detection.registry import DETECTORS
from meetsafe.extend import ATTACKS
from meetsafe.models import assets, hubs
from meetsafe.models.model import Model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = ("clean", "photos", "train", "unseen", "uploads", "images", "held-out", "new-camera")
LESS_EFFORT = {
    "attack": "--steps 3",
    "harden": "--epochs 1 --width 0.125",
    "train": "--epochs 1",
    # The two papers have tests of their own.
    "reproduce": "--help",
    "serve": "--port 0",
}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def workplace(tmp_path, monkeypatch, fashion, guard_file, model):
    monkeypatch.chdir(tmp_path)
    for place, name in enumerate(FOLDERS):
        images, labels = (part[2000 + 60 * place :][:60] for part in fashion)
        write_folder(
            tmp_path / name, images, [f"{c}/{n}.png" for n, c in enumerate(labels.tolist())]
        )
    (tmp_path / "data").mkdir()
    for name in ("cifar10-train", "cifar10-test", "mnist-train", "mnist-test"):
        archive(tmp_path / f"data/{name}.npz", fashion, slice(40))
    (tmp_path / "net.py").write_text("from meetsafe.models.assets import model as build")
    torch.save(model.state_dict(), "net.pt")
    shutil.copy(guard_file, "guard.safetensors")
    shutil.copy(ROOT / "examples/plugin.py", "plugin.py")
    monkeypatch.setitem(hubs.HUBS, "timm", lambda name, weights: Model(assets.model()))
    monkeypatch.setitem(EFFORTS, "default", Effort(4, 0.02))
    monkeypatch.setitem(ATTACKS, "adaptive", partial(Adaptive, steps=3, queries=3, targets=1))
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: None)
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    monkeypatch.setattr(meetsafe, "harden", partial(meetsafe.harden, epochs=1, width=0.125), False)
    built_in = {id(each): dict(each) for each in (DETECTORS, ATTACKS)}
    yield
    for each in (DETECTORS, ATTACKS):
        for name in each.keys() - built_in[id(each)]:
            del each[name]


@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_examples_run(page, workplace, command, model, fashion, guard_file):
    images, labels = (part[3000:3020] for part in fashion)
    names = {"meetsafe": meetsafe, "model": model, "guard": meetsafe.load(guard_file, model)}
    names |= {"images": images, "test_images": images, "labels": labels}
    names |= {"clean_images": fashion[0][3100:3300], "training_images": fashion[0][3300:3400]}
    names |= {"training_set": images, "cross_entropy": torch.nn.functional.cross_entropy}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
            continue
        for words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if words[0] == "python":
                assert (ROOT / words[1]).is_file()
            elif words[0] in {"meetsafe", "torchrun"}:
                words = words[words.index("meetsafe") + 1 :]
                name = next(word for word in words if word in main.commands)
                result = command(*words, *LESS_EFFORT.get(name, "").split())
                assert result.exit_code in {0, 1}, (words, result.output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
