"""Run on GKE as a JobSet, with the code in a ConfigMap so that no image has to be built."""

import dataclasses
import shlex
from typing import Any

import click
import yaml

from statelab.launch.clusters import accelerators
from statelab.launch.clusters.cloud import SCRIPTS, beside_archive, bucket_workdir, flags, pack
from statelab.launch.clusters.shipment import ARCHIVE, Shipment, commented
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Plan
from statelab.launch.workdir.versions import PYTHON

_CONFIGMAP_BYTES = 2**20
_START = f'tar -xzmf /shipment/{ARCHIVE} || exit 1; exec bash {SCRIPTS}/start.sh "$@"'
# Preempted pods are replaced without limit, and bad input ends the JobSet. Any other failure
# exhausts backoffLimit, and the JobSet restarts every pod.
_POD_FAILURE_RULES = [
    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}},
    {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}},
]
_BAD_INPUT_RULE = {
    "name": "badInput",
    "action": "FailJobSet",
    "onJobFailureReasons": ["PodFailurePolicy"],
}


@dataclasses.dataclass(frozen=True)
class Gke:
    tpu: str | None = None
    gpus: str | None = None
    nodes: int | None = None
    spot: bool = False
    selector: tuple[tuple[str, str], ...] = ()
    context: str | None = None
    namespace: str | None = None
    service_account: str | None = None
    image: str = f"python:{PYTHON}-slim"
    pip: tuple[str, ...] = ()
    restarts: int = 10

    def hardware(self) -> accelerators.Hardware:
        nodes, _, _ = self._pods()
        if self.tpu:
            return accelerators.tpu_hardware(self.tpu)
        return accelerators.gpu_hardware(str(self.gpus), nodes)

    def pack(self, shipment: Shipment, plan: Plan) -> Shipment:
        return pack(shipment, plan, "tpu" if self.tpu else "cuda", self.pip, _CONFIGMAP_BYTES)

    def launch(self, shipment: Shipment, dry_run: bool) -> None:
        workdir = bucket_workdir(shipment)
        if (size := len(shipment.archive())) > _CONFIGMAP_BYTES:
            raise InputError(f"the code to ship takes {size:,} bytes, and a ConfigMap holds 1 MiB")
        name = shipment.name(shipment.fingerprint(self))
        manifest = yaml.safe_dump(self._jobset(name, shipment.arguments()), sort_keys=False)
        kubectl = ["kubectl", *flags(context=self.context, namespace=self.namespace)]
        upload = [*kubectl, "create", "configmap", name, f"--from-file={ARCHIVE}"]
        submit = [*kubectl, "create", "--filename=-"]
        if dry_run:
            click.echo(shipment.describe(ARCHIVE, "requirements.txt", f"{SCRIPTS}/start.sh"))
            click.echo(commented(map(shlex.join, (upload, submit))) + manifest, nl=False)
            return
        remove = shlex.join([*kubectl, "delete", "jobset,configmap", name, "--ignore-not-found"])
        with beside_archive(shipment, "kubectl") as call:
            if call(upload).returncode:
                raise click.ClickException(
                    f"kubectl could not store the code. If {name} exists, this launch was made "
                    f"before; to make it again, first run: {remove}"
                )
            if call(submit, input=manifest).returncode:
                call([*kubectl, "delete", "configmap", name])
                raise click.ClickException("kubectl could not create the JobSet")
        pods = f"--selector=jobset.sigs.k8s.io/jobset-name={name}"
        click.echo(f"Progress: {shlex.join(['statelab', 'status', workdir])}")
        click.echo(f"Log:      {shlex.join([*kubectl, 'logs', pods, '--tail=-1'])}")
        click.echo(f"Remove:   {remove}")

    def _pods(self) -> tuple[int, dict[str, int], dict[str, str]]:
        """The number of pods, the limits of each, and the labels of their nodes."""
        if self.tpu and not self.gpus:
            topology, chips = accelerators.tpu_slice(self.tpu)
            generation = accelerators.tpu_generation(self.tpu)
            # Hosts have four chips, except that a flat slice of up to eight fits on one.
            single = chips <= 8 and topology.count("x") == 1
            nodes = self.nodes or (1 if single else chips // 4)
            if chips != 4 * nodes and not (single and nodes == 1):
                raise InputError(f"{self.tpu} does not come as {nodes} hosts; leave out --nodes")
            labels = {
                "cloud.google.com/gke-tpu-accelerator": str(generation.gke_label),
                "cloud.google.com/gke-tpu-topology": topology,
            }
            if generation.gke_label == "tpu7x" and nodes > 1:
                # The name that Google's own tools give the workload policy; --selector replaces it.
                policy = f"{self.tpu}-{topology}-placement-policy"
                labels["cloud.google.com/placement-policy-name"] = policy
            return nodes, {"google.com/tpu": chips // nodes}, labels
        if self.gpus and not self.tpu:
            kind, count = accelerators.gpu_kind_and_count(self.gpus)
            labels = {"cloud.google.com/gke-accelerator": kind} if kind else {}
            return self.nodes or 1, {"nvidia.com/gpu": count}, labels
        raise InputError("--on gke needs either --tpu or --gpus")

    def _jobset(self, name: str, arguments: list[str]) -> dict[str, Any]:
        nodes, limits, labels = self._pods()
        metadata: dict[str, Any] = {"name": name}
        env: list[dict[str, Any]] = []
        if self.tpu and nodes > 1:
            arguments = [*arguments, "--distributed"]
            metadata["annotations"] = {  # a slice is one node pool
                "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
            }
        if self.gpus:
            env += [
                {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"},  # GKE's driver
                {"name": "JAX_PLATFORMS", "value": "cuda,cpu"},  # fail rather than train on the CPU
            ]
        if self.gpus and nodes > 1:
            index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
            env += [
                {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{name}-run-0-0.{name}:8476"},
                {"name": "JAX_NUM_PROCESSES", "value": str(nodes)},
                {"name": "JAX_PROCESS_ID", "valueFrom": {"fieldRef": {"fieldPath": index}}},
            ]
        if self.spot:
            labels["cloud.google.com/gke-spot"] = "true"
        container = {
            "name": "statelab",
            "image": self.image,
            "workingDir": "/work",
            "command": ["bash", "-c", _START, "statelab"],
            "args": [word.replace("$", "$$") for word in arguments],  # Kubernetes expands $(NAME)
            "env": env,
            "resources": {"limits": limits},
            "volumeMounts": [
                {"name": "shipment", "mountPath": "/shipment"},
                {"name": "work", "mountPath": "/work"},
            ],
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 120,
            "serviceAccountName": self.service_account or "default",
            "nodeSelector": labels | dict(self.selector),
            "containers": [container],
            "volumes": [
                {"name": "shipment", "configMap": {"name": name}},
                {"name": "work", "emptyDir": {}},
            ],
        }
        job = {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": _POD_FAILURE_RULES},
            "template": {"spec": pod},
        }
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": metadata,
            "spec": {
                "failurePolicy": {
                    "maxRestarts": self.restarts,
                    "restartStrategy": "BlockingRecreate",  # old pods must let go of the workdir
                    "rules": [_BAD_INPUT_RULE],
                },
                "replicatedJobs": [{"name": "run", "replicas": 1, "template": {"spec": job}}],
            },
        }
