import os

import pytest
import torch
from click.testing import CliRunner
from helpers import fit
from hypothesis import settings

from meetsafe.cli import main
from meetsafe.models import assets

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

FITTED = 1500

# No test may depend on a download.
os.environ["HF_HUB_OFFLINE"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def fashion():
    return assets.fashion_mnist()


@pytest.fixture(scope="session")
def clean(fashion):
    return fashion[0][:FITTED]


@pytest.fixture(scope="session")
def fresh(fashion):
    """Images that no guard in the tests was fitted on."""
    return fashion[0][FITTED:]


@pytest.fixture(scope="session")
def correct(fashion):
    """Fresh images that the model classifies correctly, and their labels."""
    images, labels = (part[FITTED : FITTED + 250] for part in fashion)
    right = assets.model()(images).argmax(1) == labels
    return images[right][:200], labels[right][:200]


@pytest.fixture
def model():
    return assets.model()


@pytest.fixture(scope="session")
def guards(clean):
    class Fitted(dict):
        def __missing__(self, name):
            return self.setdefault(name, fit(assets.model(), clean, detector=name))

    return Fitted()


@pytest.fixture(scope="session")
def hardened(clean):
    return fit(assets.model(), clean, sentinel=assets.SENTINEL)


@pytest.fixture(scope="session")
def guard(guards):
    return guards["default"]


@pytest.fixture(scope="session")
def model_name():
    return f"{assets.__file__}:model"


@pytest.fixture(scope="session")
def command():
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="session")
def guard_file(guard, tmp_path_factory):
    guard.save(path := tmp_path_factory.mktemp("guard") / "guard.safetensors")
    return path
