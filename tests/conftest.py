import pytest
from helpers import fit
from hypothesis import settings

from meetsafe import assets
from meetsafe.detectors.registry import DETECTORS

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

FITTED = 1500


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
    return {name: fit(assets.model(), clean, detector=name) for name in DETECTORS}


@pytest.fixture(scope="session")
def guard(guards):
    return guards["default"]


@pytest.fixture(scope="session")
def model_name():
    return f"{assets.__file__}:model"
