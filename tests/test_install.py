"""The package as users install it, run from a folder whose own modules could shadow it."""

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
