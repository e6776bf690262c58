import importlib.metadata
import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from statelab.launch.clusters import cloud
from statelab.launch.clusters.shipment import Shipment
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.workdir import versions

ROOT = Path(__file__).parents[2]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_every_tracked_file_of_the_packages_ships():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    listing = ["git", "ls-files", "ncr", "ssm_hybrid", "statelab"]
    tracked = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    shipped = Shipment.gather(Request("ncr")).files
    assert tracked and not [n for n in tracked if n not in shipped and (ROOT / n).exists()]


def test_edits_ship_and_strays_do_not(tmp_path, monkeypatch):
    strays = ["ncr/key.json", "ncr/.env", "ncr/.hidden/a.py", "ncr/a.pyc", "other/a.py", "a.py"]
    write(tmp_path, dict.fromkeys([*strays, "ncr/new.py"], "old"))
    monkeypatch.setattr(versions, "ROOT", tmp_path)
    before = Shipment.gather(Request("ncr"))
    write(tmp_path, {"ncr/new.py": "edited"})
    after = Shipment.gather(Request("ncr"))
    with tarfile.open(fileobj=io.BytesIO(after.archive())) as tar:
        assert [name for name in tar.getnames() if "dist-info" not in name] == ["ncr/new.py"]
        assert tar.extractfile("ncr/new.py").read() == b"edited"
    assert before.fingerprint() != after.fingerprint()


def test_a_study_brings_only_the_neighbours_it_imports_or_names(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    study = "import lab_tools.sizes\nfrom statelab.launch.studies.ncr import STUDY\n"
    wanted = {"mine.py": study, "lab_tools/__init__.py": "", "lab_tools/sizes.py": "", "t.csv": ""}
    write(tmp_path, wanted | {"tokens.py": "", "lab_tools/unused.py": ""})
    request = Request(str(tmp_path / "mine.py"), preset="smoke")
    shipped = Shipment.gather(
        request, make_plan(request).project, [str(tmp_path / "t.csv")]
    ).inlined()
    assert {n for n in shipped.files if n.startswith("user/")} == {f"user/{n}" for n in wanted}
    assert shipped.arguments()[0] == "mine.py"


def test_two_files_of_one_name_are_refused(tmp_path):
    write(tmp_path, {"a/x.py": "1", "b/x.py": "2"})
    with pytest.raises(InputError, match=r"x\.py"):
        Shipment.gather(Request(f"{tmp_path}/a/x.py", config=f"{tmp_path}/b/x.py"))


@pytest.mark.parametrize(("extra", "other"), [("tpu", "cuda"), ("cuda", "tpu")])
def test_requirements_hold_our_versions_and_the_right_accelerator(extra, other):
    request = Request("ncr", workdir="gs://bucket/run")
    files = cloud.pack(Shipment.gather(request), make_plan(request), extra, ["einshape"], 0).files
    text = files["requirements.txt"].decode()
    (jax,) = [line for line in text.splitlines() if line.startswith(f"jax[{extra}")]
    assert f"=={importlib.metadata.version('jax')}" in jax
    assert "\ngcsfs" in text and text.endswith("\neinshape\n")
    assert other not in text and "statelab" not in text and "tensorflow" not in text
