"""The Hugging Face token and the image-pull secret."""

import base64

import pulumi
import pulumi_kubernetes as k8s

from dynorig_components._component import KubeComponent
from dynorig_components.kube_target import KubeTarget


class Credentials(KubeComponent):
    """Pods use these Secrets by name and `depends_on` this component, so that a new token restarts nothing."""

    token_secret: str
    """It is there with no token too, empty."""
    pull_secret: str | None

    def __init__(
        self,
        name: str,
        *,
        target: KubeTarget,
        token: pulumi.Input[str] | None = None,
        pull_credentials: pulumi.Input[str] | None = None,
        token_secret: str = "hf-token-secret",
        pull_secret: str = "image-pull-secret",
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """`pull_credentials` is the text of a Docker `config.json`."""
        super().__init__("Credentials", name, target, opts)
        self.token_secret, self.pull_secret = token_secret, None
        k8s.core.v1.Secret(
            f"{name}-token",
            metadata=target.metadata(token_secret),
            data=None if token is None else {"HF_TOKEN": _sealed(token)},
            opts=self._child(),
        )
        if pull_credentials is not None:
            self.pull_secret = pull_secret
            k8s.core.v1.Secret(
                f"{name}-pull",
                metadata=target.metadata(pull_secret),
                type="kubernetes.io/dockerconfigjson",
                data={".dockerconfigjson": _sealed(pull_credentials)},
                opts=self._child(),
            )
        self.register_outputs({})


def _sealed(text: pulumi.Input[str]) -> pulumi.Output[str]:
    # A value read from a file often ends in a newline, which no HTTP header may hold.
    return pulumi.Output.secret(text).apply(
        lambda value: base64.b64encode(value.strip("\ufeff \t\r\n").encode()).decode()
    )
