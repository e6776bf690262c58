"""Run on a queued Cloud TPU: create it, follow the run, replace it if preempted, delete it."""

import dataclasses
import hashlib
import re
import shlex
from typing import Any

import click

from statelab.launch.clusters.accelerators import Hardware, tpu_generation, tpu_hardware
from statelab.launch.clusters.cloud import (
    INLINE_BYTES,
    SCRIPTS,
    beside_archive,
    bucket_workdir,
    flags,
    pack,
)
from statelab.launch.clusters.shipment import ARCHIVE, Shipment
from statelab.launch.clusters.tpu_supervisor import LeftRunning, Supervisor
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Plan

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

    def hardware(self) -> Hardware:
        return tpu_hardware(self.tpu)

    def pack(self, shipment: Shipment, plan: Plan) -> Shipment:
        return pack(shipment, plan, "tpu", self.pip, room=INLINE_BYTES)

    def launch(self, shipment: Shipment, dry_run: bool) -> None:
        # One workdir, one TPU: a second launch finds the first instead of paying twice.
        name = shipment.name(hashlib.sha256(bucket_workdir(shipment).encode()).hexdigest()[:10])
        fingerprint = shipment.fingerprint(self)
        commands = self._commands(shipment, name, fingerprint)
        if dry_run:
            shown = "requirements.txt", f"{SCRIPTS}/tpu_host.sh", f"{SCRIPTS}/start.sh"
            click.echo(shipment.describe(ARCHIVE, *shown))
            click.echo(
                "# `list` and `describe` are polled; a lost TPU is deleted, and all repeats."
            )
            click.echo("\n".join(map(shlex.join, commands.values())))
            return
        delete = shlex.join(commands["delete"])
        with beside_archive(shipment, "gcloud") as call:
            supervisor = Supervisor(call, commands)
            existing = supervisor.find()
            if existing is None:
                raise click.ClickException("gcloud could not list TPUs; nothing was created")
            if existing and _fingerprint(existing) != fingerprint:
                raise InputError(
                    f"{name} has this workdir, with other code or options. "
                    f"Wait for it, or stop it with: {delete}"
                )
            spared = False
            try:
                supervisor.see_through(exists=bool(existing))
            except LeftRunning as error:
                spared = True
                raise click.ClickException(
                    f"{error}. {name} may still be training, and deletes itself once idle. "
                    f"Launch again to follow it, or stop it with: {delete}"
                ) from error
            finally:
                if not spared and not supervisor.delete():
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
            "describe": [*hosts, "describe", name, "--format=value(state)", *where],
            "delete": delete,
        }


def _fingerprint(resource: dict[str, Any]) -> str | None:
    return resource["tpu"]["nodeSpec"][0]["node"].get("labels", {}).get("statelab")
