"""An emulated gs://bucket on loopback, with a delay on each request and a log of its writes."""

import collections
import contextlib
import http.server
import itertools
import logging
import threading
import time
from typing import Any
from urllib.parse import unquote

from gcp_storage_emulator import server as emulator
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.storage import Storage


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.one_at_a_time = threading.Lock()  # the emulator's store is not made for threads
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # each 404 is an error
        self.empty()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def empty(self) -> None:
        self.delay, self.requests = 0.0, []
        self.writes: dict[str, list[float]] = collections.defaultdict(list)
        self.storage = _Logged(self.writes)
        create_bucket("bucket", self.storage)

    @property
    def environment(self) -> dict[str, str]:
        """Each client library has its own setting for the address, and for skipping credentials."""
        address = f"127.0.0.1:{self.server_port}"
        endpoints = "STORAGE_EMULATOR_HOST CLOUD_STORAGE_EMULATOR_ENDPOINT TENSORSTORE_GCS_HTTP_URL"
        return {
            **dict.fromkeys(endpoints.split(), f"http://{address}"),
            **{f"GCE_METADATA_{name}": address for name in ("HOST", "ROOT", "IP")},
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }

    def closest_writes(self) -> float:
        """The fewest seconds between two writes of one object."""
        pairs = (pair for times in self.writes.values() for pair in itertools.pairwise(times))
        return min((later - earlier for earlier, later in pairs), default=float("inf"))


class _Logged(Storage):
    def __init__(self, writes: dict[str, list[float]]) -> None:
        super().__init__(use_memory_fs=True)
        self.writes = writes

    def create_file(self, bucket: str, name: str, *args: Any, **kwargs: Any) -> None:
        self.writes[name].append(time.monotonic())
        super().create_file(bucket, name, *args, **kwargs)

    def _write_config_to_file(self) -> None:
        """The emulator would serialise its whole index after each write, for a restart."""


class _Handler(emulator.RequestHandler):
    def __init__(self, request: Any, address: Any, server: Bucket) -> None:
        super().__init__(server.storage, request, address, server)

    def _serve(self) -> None:
        time.sleep(self.server.delay)
        with self.server.one_at_a_time:
            self.server.requests.append(f"{self.command} {unquote(self.path)}")
            with contextlib.suppress(ConnectionError):  # a client may leave before the answer
                emulator.Router(self).handle(self.command)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def end_headers(self) -> None:
        self.send_header("x-goog-generation", "1")  # the real service does, and clients need it
        super().end_headers()
