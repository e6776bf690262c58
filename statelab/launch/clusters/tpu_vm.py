"""Run on a queued Cloud TPU: create it, follow the run, replace it if preempted, delete it."""

import dataclasses
import hashlib
import json
import re
import shlex
import subprocess
import time
from typing import Any

import click

from statelab.launch.clusters.accelerators import tpu_generation
from statelab.launch.clusters.cloud import SCRIPTS, Call, beside_archive, bucket_workdir, flags
from statelab.launch.clusters.shipment import ARCHIVE, Shipment
from statelab.launch.errors import InputError

POLL_SECONDS = 20.0
_COPY_ATTEMPTS = 5
_FINISHED, _FAILED, _BAD_INPUT = 0, 101, 102  # from tpu_host.sh
# Every host runs this from boot, so a TPU whose launcher has died does not bill for ever.
# It has no comma, which would end the value of --metadata.
_WATCHDOG = """#!/bin/bash
(while true; do
  sleep 60
  if pgrep -f tpu_host.sh; then idle=0; elif ((++idle >= 30)); then {delete}; fi
done) >/dev/null 2>&1 &"""


@dataclasses.dataclass(frozen=True)
class TpuVm:
    tpu: str
    zone: str
    project: str | None = None
    spot: bool = False
    service_account: str | None = None
    create_flag: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    restarts: int = 3

    def launch(self, shipment: Shipment, dry_run: bool) -> None:
        shipment = shipment.with_requirements("tpu", self.pip)
        # One workdir, one TPU: a second launch finds the first instead of paying twice.
        name = shipment.name(hashlib.sha256(bucket_workdir(shipment).encode()).hexdigest()[:10])
        fingerprint = shipment.fingerprint(self)
        commands = self._commands(shipment, name, fingerprint)
        if dry_run:
            shown = "requirements.txt", f"{SCRIPTS}/tpu_host.sh", f"{SCRIPTS}/start.sh"
            click.echo(shipment.describe(ARCHIVE, *shown))
            click.echo("# `list` is polled; after a preemption, `delete` runs and all repeats.")
            click.echo("\n".join(map(shlex.join, commands.values())))
            return
        delete = shlex.join(commands["delete"])
        with beside_archive(shipment, "gcloud") as call:
            existing = _find(call, commands["list"])
            if existing is None:
                raise click.ClickException("gcloud could not list TPUs; nothing was created")
            if existing and _fingerprint(existing) != fingerprint:
                raise InputError(
                    f"{name} has this workdir, with other code or options. "
                    f"Wait for it, or stop it with: {delete}"
                )
            try:
                _supervise(call, commands, exists=bool(existing))
            finally:
                if _find(call, commands["list"]) != {} and call(commands["delete"]).returncode:
                    raise click.ClickException(f"{name} may still be billed. Run: {delete}")
        click.echo(f"Finished, and {name} is deleted. Results: {shipment.request.workdir}")

    def _commands(self, shipment: Shipment, name: str, fingerprint: str) -> dict[str, list[str]]:
        runtime = tpu_generation(self.tpu).runtime
        if not runtime:
            raise InputError(f"{self.tpu} is not offered as a TPU VM; use --on gke")
        for value in filter(None, [self.zone, self.project]):
            if not re.fullmatch(r"[\w.:-]+", value):
                raise InputError(f"{value!r} is not the name of a zone or project")
        for flag in self.create_flag:
            if re.match("--(labels|metadata|node-|zone|project|async)", flag):
                raise InputError(f"--create-flag {flag} would undo a setting that launch needs")
        queue = ["gcloud", "compute", "tpus", "queued-resources"]
        hosts = ["gcloud", "compute", "tpus", "tpu-vm"]
        where = [f"--zone={self.zone}", *flags(project=self.project), "--quiet"]
        reach = ["--worker=all", *["--internal-ip"] * ("--internal-ips" in self.create_flag)]
        delete = [*queue, "delete", name, "--force", *where]
        create = [
            f"--node-id={name}",
            f"--accelerator-type={self.tpu}",
            f"--runtime-version={runtime}",
            f"--labels=statelab={fingerprint}",
            f"--metadata=startup-script={_WATCHDOG.format(delete=shlex.join(delete))}",
            *["--spot"] * self.spot,
            *flags(service_account=self.service_account),
            *self.create_flag,
        ]
        run = [str(self.restarts), bucket_workdir(shipment), *shipment.arguments(), "--distributed"]
        remote = (
            f"mkdir -p {name} && cd {name} && tar --skip-old-files -xzmf ../{ARCHIVE} && "
            f"bash {SCRIPTS}/tpu_host.sh {shlex.join(run)}"
        )
        # Without keepalives, ssh waits for hours on a host that has vanished.
        keepalive = "--ssh-flag=-oServerAliveInterval=30"
        return {
            "list": [*queue, "list", f"--filter=name~/{name}$", "--format=json", *where],
            "create": [*queue, "create", name, *create, *where],
            "copy": [*hosts, "scp", ARCHIVE, f"{name}:", *reach, *where],
            "run": [*hosts, "ssh", name, *reach, keepalive, *where, f"--command={remote}"],
            "delete": delete,
        }


def _supervise(call: Call, commands: dict[str, list[str]], exists: bool) -> None:
    """Return once the run has finished."""

    def require(step: str) -> None:
        if call(commands[step]).returncode:
            raise click.ClickException(f"gcloud could not {step} the TPU")

    if not exists:
        require("create")
    failed_copies, previous = 0, None
    while True:
        resource = _find(call, commands["list"])
        if resource == {}:
            raise click.ClickException("the TPU was deleted; `statelab status` shows what it did")
        state = resource["state"]["state"] if resource else "UNKNOWN"
        if state != previous:
            click.echo(f"The TPU is {state}. Ctrl-C deletes it.", err=True)
        previous = state
        if resource and state == "FAILED":
            raise click.ClickException(f"the TPU request failed: {json.dumps(resource['state'])}")
        if state == "SUSPENDED":
            require("delete")
            require("create")
            failed_copies = 0
        elif state == "ACTIVE":
            failed_copies = failed_copies + 1 if call(commands["copy"]).returncode else 0
            if failed_copies == _COPY_ATTEMPTS:
                raise click.ClickException("could not reach the TPU's hosts over ssh")
            outcome = None if failed_copies else call(commands["run"]).returncode
            if outcome == _FINISHED:
                return
            if outcome == _BAD_INPUT:
                raise InputError("the run refused its input on the TPU; its log is above")
            if outcome == _FAILED:
                raise click.ClickException("the run kept failing on the TPU; its log is above")
        time.sleep(POLL_SECONDS)


def _find(call: Call, command: list[str]) -> dict[str, Any] | None:
    """The queued resource; empty if there is none; None if gcloud cannot tell."""
    listing = call(command, stdout=subprocess.PIPE)
    return None if listing.returncode else next(iter(json.loads(listing.stdout)), {})


def _fingerprint(resource: dict[str, Any]) -> str | None:
    return resource["tpu"]["nodeSpec"][0]["node"].get("labels", {}).get("statelab")
