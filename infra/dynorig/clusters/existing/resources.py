"""A cluster that is already there: a kubeconfig context, or the sandbox."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pulumi
import pulumi_kubernetes as k8s

from dynorig.clusters.protocol import Gpus
from dynorig.config.invocation import SANDBOX_VARIABLE
from dynorig.config.plan import Plan
from dynorig_components.cluster_check import ClusterCheck
from dynorig_components.kube.api import load_context
from dynorig_components.kube_target import KubeTarget
from dynorig_components.specs.cluster import ExistingSpec
from dynorig_perf.errors import InputError, RunError


class ExistingResources:
    control_plane: pulumi.Resource | None = None
    volume: pulumi.Input[str] | None = None

    def __init__(self, plan: Plan, spec: ExistingSpec) -> None:
        self._path = _sandbox_kubeconfig() if spec.kind == "sandbox" else None
        self._context = spec.context or _current_context(self._path)
        self.kubeconfig: pulumi.Input[str] | None = self._path
        self.context: pulumi.Input[str] | None = self._context
        self.conventions = spec
        self.outputs: Mapping[str, Any] = {}
        self.provider = k8s.Provider(
            "cluster",
            # The provider reads KUBECONFIG by itself, lists too; its SDK would store the variable as one path.
            kubeconfig=self._path or "",
            context=self._context,
            cluster_identifier=self._context,
        )
        target = KubeTarget(self.provider, plan.namespace, self.kubeconfig, self.context)
        graph = plan.serving.name if plan.deployment.dynamo else None
        check = ClusterCheck("cluster-check", target=target, spec=spec, graph=graph, deployment=plan.deployment)
        self.ready: Sequence[pulumi.Resource] = [check]

    def port_forward_prefix(self) -> str:
        flags = {"--kubeconfig": self._path, "--context": self._context}
        return shlex.join(["kubectl", *(word for flag, value in flags.items() if value for word in (flag, value))])

    def start_gpus(self, after: Sequence[pulumi.Resource]) -> Gpus:
        return Gpus()


def _sandbox_kubeconfig() -> str:
    if folder := os.environ.get(SANDBOX_VARIABLE):
        return str(Path(folder, "kubeconfig"))
    raise InputError('cluster.kind: no sandbox is running in this shell. Run: eval "$(dynorig sandbox up)"')


def _current_context(kubeconfig: str | None) -> str | None:
    """Kept in state, so that `destroy` reaches the same cluster after kubectl has been pointed elsewhere."""
    try:
        return load_context(kubeconfig, None).context_name
    except RunError:
        return None  # A preview needs no cluster; in an update, the check says what is missing.
