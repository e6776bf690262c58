import json
import os
from pathlib import Path

import jax
import pytest
import submitit  # noqa: F401  Imported later, it would have absl close the stream that pytest reads.

from benchmarks.pod.bucket import Bucket
from ssm_hybrid.scan.backend import planned_for

# Before any storage client is imported: each gs:// path of every test is on loopback.
BUCKET = Bucket()
os.environ.update(BUCKET.environment)
jax.config.update("jax_num_cpu_devices", 8)


# Files of tests that mostly compile, or start processes. `make test-slow` runs them.
SLOW = {
    "clusters": "gke rehearsal tpu_vm",
    "launch": "accelerator_plans any_model gcs memory precision processes provenance sharding "
    "train watching",
    "memory": "studies",
    "scaling": "study",
    "scan": "accelerator_plans accuracy devices hard_inputs transformations",
    "studies": "ncr sequence",
    "mixers": "packing",
    "tests": "install",
}


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in SLOW.get(item.path.parent.name, "").split():
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """The tests' runs share one cache, which is not the user's."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        patch.setenv("XDG_STATE_HOME", str(base / "state"))
        yield


@pytest.fixture
def bucket():
    """The emulator behind gs://bucket, emptied."""
    BUCKET.empty()
    return BUCKET


@pytest.fixture(scope="module")
def accelerator_plans():
    """A module's programs take the branches that they would on an accelerator."""
    with planned_for("tpu"):
        yield


@pytest.fixture(scope="module")
def unoptimised():
    """For tests whose time is all compilation."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def published(name):
    path = Path(__file__).parents[2] / "shared" / "published" / name
    if not path.exists():
        pytest.skip(f"the authors' per-seed results are not at {path}")
    return json.loads(path.read_text())


@pytest.fixture(scope="session")
def published_ncr():
    return published("ncr_k8.json")


@pytest.fixture(scope="session")
def published_hybrid():
    return published("hybrid_runs.json")["runs"]
