"""The processes of one run: how they meet, agree, and end together.

They talk through JAX's coordination service and not through device collectives, so that a wait has
no time limit, and a process that has failed can still say so.
"""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from orbax.checkpoint import multihost

from statelab.launch.errors import InputError, Preempted

HEARTBEAT_SECONDS = 30  # of silence from one process, after which JAX ends the others

_rounds = itertools.count()


@dataclasses.dataclass(frozen=True)
class Cluster:
    """How the processes of one run find each other. What is left out, JAX detects."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def join(self) -> None:
        named = None not in dataclasses.astuple(self)
        host = (self.coordinator or "").rpartition(":")[0].strip("[]")
        if "jax_enable_preemption_service" in jax.config.values:  # not in JAX 0.7
            jax.config.update("jax_enable_preemption_service", False)  # the trainer handles SIGTERM
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.processes,
                self.process_id,
                cluster_detection_method="deactivate" if named else None,
                heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
                # JAX would listen on every interface, even for a run on one machine.
                coordinator_bind_address=self.coordinator if _is_loopback(host) else None,
            )
        except ValueError as error:
            raise InputError(f"cannot join the cluster: {error}") from error


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class _PeerFailed(BaseException):
    """Carries another process's error out to `in_lockstep`."""


@contextlib.contextmanager
def in_lockstep() -> Iterator[None]:
    """No process leaves before the others, and an error on one is raised on all."""
    try:
        yield
        wait_for_all()
    except _PeerFailed as failed:
        raise failed.args[0] from None
    except (Preempted, jax.errors.JaxRuntimeError):
        raise  # the first is agreed already, and after the second a peer may be past listening
    except (Exception, SystemExit) as error:
        _exchange({"refused": isinstance(error, InputError), "error": str(error) or repr(error)})
        raise


def from_each_process(value: Any) -> list[Any]:
    """Every process's JSON value. All must make the same calls, in the same order."""
    messages = _exchange({"value": value})
    for index, message in enumerate(messages):
        if "error" in message:
            kind = InputError if message["refused"] else OSError
            raise _PeerFailed(kind(f"{message['error']} (on process {index})"))
    return [message["value"] for message in messages]


def wait_for_all() -> None:
    from_each_process(None)


def is_leader() -> bool:
    return jax.process_index() == 0


def on_leader(work: Callable[[], Any]) -> Any:
    """Do `work` on the first process, and give its JSON result to all."""
    return from_each_process(work() if is_leader() else None)[0]


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    count, me = jax.process_count(), jax.process_index()
    if count == 1:
        return [message]
    board, round_, pause = multihost.get_jax_distributed_client(), next(_rounds), 1e-3
    board.key_value_set(f"statelab/{round_}/{me}", json.dumps(message))
    # Polled, because Python handles no signal during a blocking call.
    while len(posted := dict(board.key_value_dir_get(f"statelab/{round_}/"))) < count:
        time.sleep(pause := min(1.2 * pause, 0.2))
    board.key_value_delete(f"statelab/{round_ - 1}/{me}")  # all have moved on from it
    return [json.loads(posted[f"statelab/{round_}/{index}"]) for index in range(count)]
