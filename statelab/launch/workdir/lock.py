"""One run at a time in a workdir. A dead run's lock never blocks the next."""

import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from statelab.data.files import is_remote

BEAT_SECONDS = 3.0
SILENT_BEATS = 5


class WorkdirBusy(OSError):
    def __init__(self, workdir: epath.Path) -> None:
        super().__init__(
            f"another run is using {workdir}; wait for it, or choose another --workdir"
        )


@contextlib.contextmanager
def exclusive(workdir: epath.Path) -> Iterator[None]:
    workdir.mkdir(parents=True, exist_ok=True)
    with (lease if is_remote(workdir) else _kernel_lock)(workdir / "lock"):
        yield


@contextlib.contextmanager
def _kernel_lock(file: epath.Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(file, blocking=False).acquire()
    except filelock.Timeout:
        raise WorkdirBusy(file.parent) from None
    with held:
        yield


@contextlib.contextmanager
def lease(file: epath.Path) -> Iterator[None]:
    """Object stores have no locks, so the holder keeps rewriting a file: silence means death."""

    def read() -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return file.read_text()
        return None

    if (seen := read()) is not None:
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_SECONDS)
            if read() not in (seen, None):
                raise WorkdirBusy(file.parent)
    token = uuid.uuid4().hex
    file.write_text(token)
    time.sleep(BEAT_SECONDS)  # of two runs that start together, the later write wins
    if read() != token:
        raise WorkdirBusy(file.parent)

    released = threading.Event()

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(OSError):  # the next beat tries again
                file.write_text(f"{token} {count}")
            if released.wait(BEAT_SECONDS):
                return

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        file.unlink(missing_ok=True)
