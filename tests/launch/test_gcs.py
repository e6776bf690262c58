"""A gs:// workdir, against an emulator on loopback."""

import socket

import pytest
from gcp_storage_emulator import server as gcs

from tests.launch.helpers import finish, start

WORKDIR = "gs://bucket/run"


@pytest.fixture
def emulator(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = gcs.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    write_file = gcs.Response.write_file

    def with_generation(response, *args, **kwargs):
        response["x-goog-generation"] = "1"  # the real service sends this, and TensorStore needs it
        write_file(response, *args, **kwargs)

    monkeypatch.setattr(gcs.Response, "write_file", with_generation)
    url = f"http://127.0.0.1:{port}"
    # Each client library has its own setting for the address, and for skipping credentials.
    for name, value in {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCE_METADATA_HOST": f"127.0.0.1:{port}",
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        "GCE_METADATA_IP": f"127.0.0.1:{port}",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }.items():
        monkeypatch.setenv(name, value)
    server.start()
    yield
    server.stop()


def test_a_bucket_holds_a_resumable_run(emulator):
    quick = "from statelab.launch import lock; lock.BEAT_SECONDS = 0.2\ntrain.SAVE_SECONDS = 60"
    dies = f"""{quick}
import os
train.SAVE_SECONDS, save = 0, train._save
train._save = lambda states, *rest: save(states, *rest) or states.step[0] >= 15 and os._exit(9)"""
    finish(start(WORKDIR, "--seeds=0", setup=dies), 9)
    assert "holds another config" in finish(start(WORKDIR, "train.lr=1", setup=quick), 2)
    output = finish(start(WORKDIR, "--seeds=0", setup=quick))
    assert "step 16/60" in output
    assert f"Report: {WORKDIR}/report.html" in output
