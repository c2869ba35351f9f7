"""What a new cluster needs before it can run a DynamoGraphDeployment on GPUs."""

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components.specs.eks import EksSpec

_TIMEOUT_SECONDS = 900


class Platform(pulumi.ComponentResource):
    """The NVIDIA device plugin and the Dynamo operator. The node image brings the driver."""

    def __init__(
        self,
        name: str,
        *,
        spec: EksSpec,
        dynamo: bool,
        provider: k8s.Provider,
        cluster: pulumi.Resource,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            spec: The versions of the two Helm charts.
            dynamo: Whether to install the Dynamo operator.
            provider: The Kubernetes provider of the cluster.
            cluster: The control plane. When it is deleted, the charts are not uninstalled first.
            opts: Pulumi's resource options.
        """
        super().__init__("dynorig:aws:Platform", name, None, opts)
        # Uninstalling needs a live API server, and is pointless when the cluster goes too.
        child = pulumi.ResourceOptions(parent=self, provider=provider, deleted_with=cluster)
        k8s.helm.v3.Release(
            f"{name}-device-plugin",
            name="nvidia-device-plugin",
            namespace="nvidia-device-plugin",
            create_namespace=True,
            chart="nvidia-device-plugin",
            version=spec.device_plugin_version,
            repository_opts={"repo": "https://nvidia.github.io/k8s-device-plugin"},
            timeout=_TIMEOUT_SECONDS,
            opts=child,
        )
        if dynamo:
            # A Release and not a Chart: this one looks into the cluster while it renders.
            k8s.helm.v3.Release(
                f"{name}-dynamo",
                name="dynamo-platform",
                namespace="dynamo-system",
                create_namespace=True,
                chart=f"https://helm.ngc.nvidia.com/nvidia/ai-dynamo/charts/dynamo-platform-{spec.platform_version}.tgz",
                timeout=_TIMEOUT_SECONDS,
                opts=child,
            )
        self.register_outputs({})
