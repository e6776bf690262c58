"""Starts `statelab run` in processes of its own, which find each other on loopback."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

REVERSED = "from benchmarks.pod import stand_ins; stand_ins.reverse_process_ids()"
ROUNDED = "from benchmarks.pod import stand_ins; stand_ins.round_products({!r})"


class Host(subprocess.Popen):
    """`setup` is Python that runs first. With no number of `devices`, statelab chooses."""

    def __init__(self, words: Sequence[str], setup: str = "", devices: int | None = 1) -> None:
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        environment |= {"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {}
        code = f"from statelab import cli\n{setup}\ncli.main()"
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115  A full pipe would block the run.
        super().__init__(
            [sys.executable, "-c", code, "run", *words],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=self.log,
            stderr=subprocess.STDOUT,
        )
        atexit.register(self.kill)

    @property
    def output(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def finish(self, code: int | None = 0, seconds: float = 3600) -> str:
        """Its output, if it ends with this exit status. None stands for any failure."""
        try:
            self.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"the run hangs:\n{self.output}") from None
        ended_so = self.returncode != 0 if code is None else self.returncode == code
        assert ended_so, f"exit status {self.returncode}:\n{self.output}"
        return self.output


def start_pod(count: int, words: Sequence[str], setup: str = "", devices: int = 1) -> list[Host]:
    cluster = [f"--coordinator=127.0.0.1:{free_port()}", f"--processes={count}"]
    return [Host([*words, *cluster, f"--process-id={i}"], setup, devices) for i in range(count)]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
