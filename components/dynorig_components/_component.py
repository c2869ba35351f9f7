"""The base of the Kubernetes components."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components.kube_target import SKIP_AWAIT, KubeTarget
from dynorig_components.manifests.jobs import JobManifest
from dynorig_components.steps import Action, Step


class KubeComponent(pulumi.ComponentResource):
    """Creates Jobs, rights and waits as its children, in one target."""

    def __init__(self, kind: str, name: str, target: KubeTarget, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(f"dynorig:index:{kind}", name, None, opts)
        self._prefix, self._target = name, target
        # Pulumi does not pass a component's depends_on to its children.
        self._after = opts.depends_on if opts else None

    def _child(self, *depends_on: pulumi.Resource, **options: Any) -> pulumi.ResourceOptions:
        own = self._target.options(self, depends_on=list(depends_on), **options)
        return pulumi.ResourceOptions.merge(pulumi.ResourceOptions(depends_on=self._after), own)

    def _job(self, manifest: JobManifest, depends_on: Sequence[pulumi.Resource] = ()) -> pulumi.Output[str]:
        """Creates a Job, and returns its uid."""
        if manifest.code:
            depends_on = [*depends_on, self._code(manifest)]
        # replaceUnready makes a failed Job run again on the next `up`.
        annotations = SKIP_AWAIT | {"pulumi.com/replaceUnready": "true"}
        job = k8s.batch.v1.Job(
            f"{self._prefix}-job",
            metadata=self._target.metadata(manifest.name, annotations=annotations),
            spec=cast(Any, manifest.spec),
            opts=self._child(*depends_on, delete_before_replace=True),
        )
        return assigned(job, "uid")

    def _code(self, manifest: JobManifest) -> pulumi.Resource:
        metadata = self._target.metadata(f"{manifest.name}-code")
        return k8s.core.v1.ConfigMap(f"{self._prefix}-code", metadata=metadata, data=manifest.code, opts=self._child())

    def _grant(self, name: str, rules: Sequence[Mapping[str, Any]], account: str | None = None) -> pulumi.Resource:
        """Creates the Role `name`, and binds it to `account` or else to a new ServiceAccount of the same name."""
        metadata = self._target.metadata(name)
        needs: list[pulumi.Resource] = [
            k8s.rbac.v1.Role(f"{self._prefix}-role", metadata=metadata, rules=cast(Any, rules), opts=self._child())
        ]
        if account is None:
            needs.append(k8s.core.v1.ServiceAccount(f"{self._prefix}-account", metadata=metadata, opts=self._child()))
        return k8s.rbac.v1.RoleBinding(
            f"{self._prefix}-binding",
            metadata=metadata,
            role_ref={"api_group": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": account or name, "namespace": self._target.namespace}],
            opts=self._child(*needs),
        )

    def _wait(
        self, action: Action, args: Mapping[str, Any], *, key: Any, defer_failure: bool = False
    ) -> pulumi.Output[dict[str, Any]]:
        options = pulumi.ResourceOptions(parent=self)
        return Step(
            f"{self._prefix}-wait",
            action,
            self._target.step_args(**args),
            key=key,
            brief=True,
            defer_failure=defer_failure,
            opts=options,
        ).result


def assigned(created: pulumi.CustomResource, field: str) -> pulumi.Output[Any]:
    """A field of `metadata` that the API server fills in. In a preview the provider may leave it out."""
    metadata: pulumi.Output[Mapping[str, Any]] = cast(Any, created).metadata
    return metadata.apply(lambda known: known.get(field) or pulumi.UNKNOWN)


def as_job_input(content: object) -> str:
    """JSON for a pod's environment, in which Kubernetes finds no `$(NAME)` to expand."""
    return json.dumps(content).replace("$", "\\u0024")
