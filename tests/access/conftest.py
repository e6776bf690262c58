import pytest
from click.testing import CliRunner

from statelab.cli import statelab


@pytest.fixture(scope="session")
def transformers():
    pytest.importorskip("torch", reason="`make test` installs it")
    return pytest.importorskip("transformers")


@pytest.fixture
def command():
    """Runs a statelab command. Bad input is in the result's `exception`."""
    return lambda *words: CliRunner().invoke(statelab, list(map(str, words)))
