"""The Hugging Face token, the image-pull secret and the workers' own credentials."""

import base64
from collections.abc import Mapping

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent
from dynorig_components.kube_target import KubeTarget
from dynorig_components.specs.serving import STACK_SECRET


class Credentials(KubeComponent):
    """Creates the Secrets. Pods refer to them by name and `depends_on` this, so a new token restarts nothing.

    Args:
        name: The Pulumi resource name.
        target: The cluster and namespace.
        token: The Hugging Face token.
        pull_credentials: The text of a Docker `config.json`. Without it, no image-pull Secret is created.
        token_secret: The name of the token's Secret.
        pull_secret: The name of the image-pull Secret.
        worker_values: By key, the credentials that the server's pods read. Without any, their Secret is not created.
        worker_secret: The name of that Secret.
        opts: Pulumi resource options.
    """

    token_secret: str
    """The Secret exists, empty, even without a token."""
    pull_secret: str | None
    worker_secret: str | None

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        token: pulumi.Input[str] | None = None,
        pull_credentials: pulumi.Input[str] | None = None,
        token_secret: str = "hf-token-secret",
        pull_secret: str = "image-pull-secret",
        worker_values: Mapping[str, pulumi.Input[str]] | None = None,
        worker_secret: str = STACK_SECRET,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("Credentials", name, target, opts)
        self.token_secret, self.pull_secret = token_secret, None
        k8s.core.v1.Secret(
            f"{name}-token",
            metadata=target.metadata(token_secret),
            data=None if token is None else {"HF_TOKEN": _secret_value(token)},
            opts=self._child(),
        )
        if pull_credentials is not None:
            self.pull_secret = pull_secret
            k8s.core.v1.Secret(
                f"{name}-pull",
                metadata=target.metadata(pull_secret),
                type="kubernetes.io/dockerconfigjson",
                data={".dockerconfigjson": _secret_value(pull_credentials)},
                opts=self._child(),
            )
        self.worker_secret = worker_secret if worker_values else None
        if worker_values:
            k8s.core.v1.Secret(
                f"{name}-workers",
                metadata=target.metadata(worker_secret),
                data={key: _secret_value(value) for key, value in worker_values.items()},
                opts=self._child(),
            )
        self.register_outputs({})


def _secret_value(text: pulumi.Input[str]) -> pulumi.Output[str]:
    # A value read from a file often ends in a newline, which no HTTP header may hold.
    return pulumi.Output.secret(text).apply(
        lambda value: base64.b64encode(value.strip("\ufeff \t\r\n").encode()).decode()
    )
