"""The manual: its examples on small models and with less effort, its links, and the docstrings."""

import inspect
import re
import shlex
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import uvicorn
from helpers import archive, picture, write_folder
from torch.nn import functional as F

import meetsafe
from meetsafe import bayes, extend
from meetsafe.attacks.adaptive import Adaptive
from meetsafe.auditing.trials import EFFORTS, Effort
from meetsafe.cli import main
from meetsafe.data.geometry import Geometry
from meetsafe.detection.registry import DETECTORS
from meetsafe.extend import ATTACKS
from meetsafe.models import assets, hubs
from meetsafe.models.model import Model
from meetsafe.service.app import create_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
TINY_TIMM = "test_resnet"
FOLDERS = ("clean", "photos", "train", "unseen", "uploads", "images", "held-out", "new-camera")
LESS_EFFORT = {
    "attack": "--steps 3",
    "harden": "--epochs 1 --width 0.125 --time 1s",
    "train": "--epochs 1",
    # The two papers have tests of their own.
    "reproduce": "--help",
    "serve": "--port 0",
}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def run_examples(page, names, command):
    """Run a page's Python among these names, and its commands. Return the commands' names."""
    ran = []
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
            continue
        lines = code.replace("\\\n", "").splitlines()
        for words in (shlex.split(line, comments=True) for line in lines):
            if words[0] == "python":
                assert (ROOT / words[1]).is_file()
            elif words[0] in {"meetsafe", "torchrun"}:
                words = words[words.index("meetsafe") + 1 :]
                ran.append(next(word for word in words if word in main.commands))
                result = command(*words, *LESS_EFFORT.get(ran[-1], "").split())
                assert result.exit_code in {0, 1}, (words, result.output)
    return ran


@pytest.fixture
def workplace(less_effort, tmp_path, monkeypatch, fashion, guard_file, model):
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


@pytest.fixture
def less_effort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p != TUTORIAL], ids=lambda page: page.name
)
def test_examples_run(page, workplace, command, model, fashion, guard_file):
    images, labels = (part[3000:3020] for part in fashion)
    names = {"meetsafe": meetsafe, "model": model, "guard": meetsafe.load(guard_file, model)}
    names |= {"images": images, "test_images": images, "labels": labels}
    names |= {"clean_images": fashion[0][3100:3300], "training_images": fashion[0][3300:3400]}
    names |= {"training_set": images, "cross_entropy": F.cross_entropy}
    run_examples(page, names, command)


def fine_tuned(fashion):
    """Train a tiny timm model on three classes, and write photos of many sizes in class folders."""
    classes = {"bag": 8, "shoe": 7, "trousers": 1}
    images, matches = fashion[0], fashion[1][:, None] == torch.tensor([*classes.values()])
    images, labels = images[matches.any(1)], matches[matches.any(1)].long().argmax(1)
    torch.manual_seed(0)
    images = F.interpolate(images, 32, mode="bilinear") * (
        0.7 + 0.3 * torch.rand(len(images), 3, 1, 1)
    )
    model = timm.create_model(TINY_TIMM, num_classes=3)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(240, len(images), (50, 16)):
        optimiser.zero_grad()
        F.cross_entropy(model(2 * images[rows] - 1), labels[rows]).backward()
        optimiser.step()
    for row in range(240):
        folder = Path("photos" if row < 200 else "unseen", [*classes][labels[row]])
        folder.mkdir(parents=True, exist_ok=True)
        photo = picture(images[row]).resize((40 + row % 50, 44 + row % 50))
        photo.save(folder / f"{row}.jpg", quality=95)
    return model.eval()


def test_the_tutorial_leads_to_a_guard_that_works(less_effort, command, fashion, monkeypatch):
    def small_model(name, weights):
        return replace(hubs.from_timm(TINY_TIMM, weights), geometry=Geometry(3, 32, 32, 32))

    monkeypatch.setitem(hubs.HUBS, "timm", small_model)
    ran = run_examples(TUTORIAL, {"model": fine_tuned(fashion)}, command)
    assert ran == ["fit", "scan", "attack", "scan", "audit", "serve"]
    guard = meetsafe.load("guard.safetensors", "timm:any", weights="tuned.pt")
    assert guard("unseen").flagged.double().mean() < 0.2
    assert guard("attacked").flagged.double().mean() > 0.5
    named = re.findall(r"^\| (.*?) \|", TUTORIAL.read_text(), re.M)[1:]
    assert [name for name in named if name not in Path("report.html").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def public_functions():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (meetsafe, bayes, extend)
        for name in module.__all__
    }
    methods = {
        f"Guard.{name}": member
        for name, member in vars(meetsafe.Guard).items()
        if name == "__call__" or not name.startswith("_")
    }
    named = {**exported, **methods, "create_app": create_app}
    return {name: each for name, each in named.items() if inspect.isfunction(each)}


METHODS = {**DETECTORS, **ATTACKS}
CLASSES = [bayes.BayesianLinear, bayes.BayesianConv2d, extend.Detector, extend.TailMaximum]
DOCUMENTED = {**public_functions(), **METHODS, **{each.__name__: each for each in CLASSES}}


def docstrings(thing):
    """Its docstring and, for an attack, those of the attacks that it derives from."""
    family = [each for each in getattr(thing, "__mro__", ()) if extend.Attack in each.__mro__[1:]]
    return "\n\n".join(inspect.cleandoc(each.__doc__ or "") for each in family or [thing])


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_docstring_describes_each_argument(name):
    text, takes = docstrings(DOCUMENTED[name]), inspect.signature(DOCUMENTED[name]).parameters
    assert text
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", text, re.M)
    described = set(re.findall(r"^    \**(\w+): \S", "".join(sections), re.M))
    assert described == takes.keys() - {"self"}


# These two have no paper.
@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"default", "corruption"}))
def test_each_detector_and_attack_links_to_its_paper(name):
    assert "https://" in docstrings(METHODS[name])
