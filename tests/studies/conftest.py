import functools

import pytest

import statelab
from statelab.launch.training import devices


@pytest.fixture
def smoke(monkeypatch, tmp_path):
    # Several devices and a long validation have their own tests, and would only slow these.
    mesh = devices.make_mesh(1, 1, 1)
    monkeypatch.setattr(devices, "make_mesh", lambda *_: mesh)
    monkeypatch.setattr("statelab.launch.training.step.VALIDATION_EXAMPLES", 2)
    return functools.partial(statelab.run, preset="smoke", seeds=[0], workdir=tmp_path / "run")
