import pytest

from statelab.launch.errors import Preempted
from tests.launch.helpers import interrupt_after, run_toy


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run_toy(tmp_path_factory.mktemp("clean")).path.parent


@pytest.fixture
def half_done(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        interrupt_after(patch, 15)
        run_toy(tmp_path)
    return tmp_path
