"""Ends the workers from inside a cluster that the stack does not own."""

import json
from dataclasses import asdict
from typing import Any, cast

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent, assigned
from dynorig_components.kube.api import Connection
from dynorig_components.kube.lease import await_guard, keep_renewing
from dynorig_components.kube_target import SKIP_AWAIT, KubeTarget
from dynorig_components.manifests.jobs import guard_deployment, guard_rights
from dynorig_components.manifests.pods import PodSetup
from dynorig_perf.job.guard import LEASE_SECONDS, ORDERS, Orders


class Guard(KubeComponent):
    """A Lease with the orders and, if they leave anything to do, a small pod that carries them out.

    The server must depend on it. The Lease exists even without the pod: Pulumi removes an earlier update's pod
    last, so its orders have to change before the workers start.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        pods: The Secrets and tolerations that the pods get.
        orders: What to end, and when. With a `job`, this program renews the Lease for as long as it runs.
        image: Any image with Python 3.10 or later.
        lease: The name of the Lease and of the other objects.
        opts: Pulumi resource options.
    """

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        pods: PodSetup,
        orders: Orders,
        image: str,
        lease: str,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("Guard", name, target, opts)
        text = json.dumps(asdict(orders))
        created = k8s.coordination.v1.Lease(
            f"{name}-lease",
            metadata=target.metadata(lease, annotations={ORDERS: text}),
            spec={"lease_duration_seconds": LEASE_SECONDS},
            opts=self._child(),
        )
        if orders.job and not pulumi.runtime.is_dry_run():

            def renew(known: list[Any]) -> None:
                keep_renewing(Connection.model_validate(known[0]), lease)

            pulumi.Output.all(target.step_args()["connection"], assigned(created, "uid")).apply(renew)
        if orders.needs_pod:
            manifest = guard_deployment(lease, image, pods)
            rights = self._grant(lease, guard_rights(lease, orders), pods.service_account)
            deployment = k8s.apps.v1.Deployment(
                f"{name}-deployment",
                metadata=target.metadata(lease, annotations=SKIP_AWAIT),
                spec=cast(Any, manifest.spec),
                opts=self._child(self._code(manifest), rights),
            )
            key = [assigned(deployment, "uid"), assigned(deployment, "generation")]
            self._wait(await_guard, {"deployment": lease}, key=key)
        self.register_outputs({})
