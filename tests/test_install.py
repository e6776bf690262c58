"""The package as users install it, run from a folder whose own modules could shadow it."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_the_study_beside_a_users_own_modules(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site, home = tmp_path / "site", tmp_path / "home"
    zipfile.ZipFile(wheel).extractall(site)
    home.mkdir()
    for name in ("tasks", "launch"):
        (home / f"{name}.py").write_text("raise SystemExit('shadowed')")
    code = f"""
import sys
sys.path.insert(1, {str(site)!r})
import ncr, statelab
statelab.run("ncr", preset="smoke", arms="ncr", seeds="0", workdir="run")
assert all(module.__file__.startswith({str(site)!r}) for module in (ncr, statelab))
"""
    subprocess.run([sys.executable, "-c", code], cwd=home, check=True)
    assert "Axis A" in (home / "run/report.html").read_text()


def test_the_scans_own_wheel_holds_them_and_needs_only_jax(tmp_path):
    builder = WheelBuilder(str(ROOT / "packaging/scan"))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    assert builder.metadata.core.dependencies == ["jax>=0.7.2"]
    assert builder.metadata.version == importlib.metadata.version("statelab")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = """
import importlib.util, numpy as np
from ncr.power import power_read
from ssm_hybrid.scan import linear_scan
assert not importlib.util.find_spec("ncr.arms") and not importlib.util.find_spec("ssm_hybrid.model")
assert linear_scan(np.ones((1, 3)), np.ones((1, 3)))[1] == 3
assert power_read(np.eye(2)[::-1], np.eye(2), 3)[0].tolist() == [[0, 1], [1, 0]]
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "site", check=True)
