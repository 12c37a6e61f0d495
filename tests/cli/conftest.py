import pytest
from click.testing import CliRunner

from meetsafe.cli import main


@pytest.fixture(scope="session")
def command():
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="session")
def guard_file(guard, tmp_path_factory):
    guard.save(path := tmp_path_factory.mktemp("guard") / "guard.safetensors")
    return path
