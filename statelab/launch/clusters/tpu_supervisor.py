"""Sees a run through on a queued TPU, and replaces the TPU whenever it is lost."""

import dataclasses
import json
import subprocess
import time
from typing import Any

import click

from statelab.launch.clusters.cloud import Call
from statelab.launch.errors import InputError

POLL_SECONDS = 20.0
REPLACEMENTS = 100  # attempts in a row, which with their pauses take about 14 hours
_FIRST_POLLS = 15  # for hosts that were never reached, where the cause is likely ssh's set-up
_LATER_POLLS = 90  # for hosts that have gone silent, which may still be training
_STEADY_SECONDS = 300  # a connection that lasts this long has worked
_FINISHED, _FAILED, _BAD_INPUT = 0, 101, 102  # from tpu_host.sh
# A node can be in these states while its queued resource still says ACTIVE.
_LOST = ("PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "DELETING", "HIDING", "HIDDEN")
_RECOVERING = ("CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING")


class LeftRunning(Exception):
    """The fault may be at this end, so the TPU must not be deleted."""


@dataclasses.dataclass
class Supervisor:
    call: Call
    commands: dict[str, list[str]]
    reached: bool = False  # whether any TPU of this launch has answered
    replacements: int = 0  # attempts since one last did
    silent_polls: int = 0

    def see_through(self, exists: bool) -> None:
        """Return once the run has finished."""
        self.reached = exists  # by an earlier launch
        if not exists and not self._do("create"):
            raise click.ClickException("gcloud could not create the TPU")
        previous = None
        while True:
            if (resource := self.find()) == {}:
                raise click.ClickException("the TPU was deleted; `statelab status` shows its work")
            state = resource["state"]["state"] if resource else "UNKNOWN"
            if state != previous:
                click.echo(f"The TPU is {state}. Ctrl-C deletes it.", err=True)
            previous = state
            if resource and state == "FAILED" and not (self.reached or self.replacements):
                raise click.ClickException(f"the request failed: {json.dumps(resource['state'])}")
            if state in ("SUSPENDED", "FAILED"):
                self._replace()
            elif state == "ACTIVE" and self._follow():
                return
            time.sleep(POLL_SECONDS)

    def find(self) -> dict[str, Any] | None:
        """The queued resource; empty if there is none; None if gcloud cannot tell."""
        listing = self.call(self.commands["list"], stdout=subprocess.PIPE)
        return None if listing.returncode else next(iter(json.loads(listing.stdout)), {})

    def delete(self) -> bool:
        return self.find() == {} or self._do("delete")

    def _follow(self) -> bool:
        """Start or rejoin the run, and say whether it has finished."""
        outcome, began = None, time.monotonic()
        if self._do("copy"):
            self.reached, self.replacements = True, 0
            outcome = self.call(self.commands["run"]).returncode
            if time.monotonic() - began > _STEADY_SECONDS:
                self.silent_polls = 0
        if outcome == _FINISHED:
            return True
        if outcome == _BAD_INPUT:
            raise InputError("the run refused its input on the TPU; its log is above")
        self._look_into(crashed=outcome == _FAILED)
        return False

    def _look_into(self, crashed: bool) -> None:
        node, self.silent_polls = self._node_state(), self.silent_polls + 1
        if crashed and node == "READY":
            raise click.ClickException("the run kept failing on the TPU; its log is above")
        # The hosts of a slice do not go at one moment, and the last ones crash without their peers.
        if node in _LOST or (
            node in _RECOVERING and (crashed or self.silent_polls >= _LATER_POLLS)
        ):
            click.echo(f"Its hosts are {node}.", err=True)
            self._replace()
        elif self.reached and self.silent_polls >= _LATER_POLLS:
            raise LeftRunning("the TPU's hosts no longer answer ssh")
        elif not self.reached and node not in _RECOVERING and self.silent_polls >= _FIRST_POLLS:
            raise click.ClickException("could not reach the TPU's hosts over ssh")

    def _replace(self) -> None:
        """Capacity is scarcest just after a preemption, so a refusal is tried again."""
        self.silent_polls = 0
        while self.replacements < REPLACEMENTS:
            time.sleep(POLL_SECONDS * min(self.replacements, 30))
            self.replacements += 1
            click.echo(f"Replacing the TPU (attempt {self.replacements}).", err=True)
            if self.delete() and self._do("create"):
                return
        raise click.ClickException("could not replace the TPU; the same command resumes the run")

    def _node_state(self) -> str:
        return self.call(self.commands["describe"], stdout=subprocess.PIPE).stdout.strip()

    def _do(self, step: str) -> bool:
        return self.call(self.commands[step]).returncode == 0
