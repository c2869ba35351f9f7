"""`smoke`: a prompt or the probes, sent to a running stack through the API server's proxy."""

from collections.abc import Sequence
from dataclasses import dataclass

from dynorig.automation.progress import Progress
from dynorig.lifecycle.stacks import StackRef
from dynorig.lifecycle.status import PATIENCE_SECONDS, how_to_start, read_deployed
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.release import workers_of
from dynorig_components.kube.serving import ProxyTransport
from dynorig_perf.client import HEALTH, MODELS, ServerClient, listed_models
from dynorig_perf.errors import RunError
from dynorig_perf.job.readiness import complete_chat, is_simulated, own_health
from dynorig_perf.probes.run import run_probes
from dynorig_perf.quality import ProbeResult

_ANSWER_TOKENS = 1024


@dataclass(frozen=True)
class RunningServer:
    client: ServerClient
    model: str
    simulated: bool
    context_length: int | None = None
    image_url: str | None = None

    def ask(self, prompt: str | None) -> str:
        """The answer to the prompt, or to a greeting."""
        request: dict[str, object] = {}
        if prompt is not None:
            request["messages"] = [{"role": "user", "content": prompt}]
        if prompt is not None and not self.simulated:  # A mock worker never stops before its limit.
            request["max_tokens"] = min(_ANSWER_TOKENS, (self.context_length or 2 * _ANSWER_TOKENS) // 2)
        return complete_chat(self.client, self.model, **request)[0]

    def probe(self, names: Sequence[str]) -> list[ProbeResult]:
        return run_probes(
            names,
            self.client,
            self.model,
            simulated=self.simulated,
            context_length=self.context_length,
            image_url=self.image_url,
        )


def running_server(ref: StackRef, progress: Progress) -> RunningServer:
    deployed = read_deployed(ref, progress)
    api = deployed and deployed.connection and KubeApi(deployed.connection, patience_seconds=PATIENCE_SECONDS)
    if not deployed or not api or not deployed.server or api.get("services", deployed.service) is None:
        raise RunError(f"{ref.name} is not serving. {how_to_start(ref)}")
    client, plan = ServerClient(ProxyTransport(api, deployed.service)), deployed.plan or ref.plan
    listed = list(listed_models(client.read(MODELS)))
    return RunningServer(
        client,
        model=listed[0] if listed else (plan or ref.require_plan()).deployment.model,
        simulated=is_simulated(own_health(client.read(HEALTH), workers_of(api, deployed.server))),
        context_length=plan.deployment.context_length if plan else None,
        image_url=ref.plan.benchmark.probe_image_url if ref.plan else None,
    )
