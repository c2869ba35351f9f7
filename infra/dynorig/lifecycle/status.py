"""`status`, `logs` and `smoke`, which look at a stack and change nothing."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dynorig.automation.state import Deployed
from dynorig.clusters import kind_of
from dynorig.lifecycle.stacks import StackRef, open_existing
from dynorig.progress import Progress
from dynorig_components.kube.api import KubeApi
from dynorig_components.kube.release import workers_of
from dynorig_components.kube.serving import ProxyTransport
from dynorig_perf import events
from dynorig_perf.client import HEALTH, MODELS, ServerClient, listed_models
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.readiness import complete_chat, is_simulated, own_health
from dynorig_perf.probes.features import run_probes
from dynorig_perf.quality import ProbeResult

_PATIENCE_SECONDS = 10
_POLL_SECONDS = 1
_ANSWER_TOKENS = 1024


def status(ref: StackRef, progress: Progress) -> list[str]:
    """Lines that say what is on, what it costs and until when."""
    try:
        deployed = _deployed(ref, progress)
    except (InputError, RunError) as failure:
        if not (ref.plan and kind_of(ref.plan).rents_nodes):
            raise
        progress(f"The stack's state cannot be read, so the config names the cluster. {failure}", "yellow")
        deployed = None
    if deployed and deployed.plan and not ref.sets:
        ref = replace(ref, plan=deployed.plan)
    cluster = ref.cluster(deployed)
    return cluster.status() if cluster else [f"{ref.name}: nothing is deployed, and no GPU is on."]


def logs(ref: StackRef, progress: Progress, *, follow: bool, tail: int, pod: str = "") -> Iterator[tuple[str, str]]:
    """Pairs of a pod's name and a log line, in time order. Only pods whose name contains `pod` are read."""
    deployed = _deployed(ref, progress)
    if not deployed or not deployed.connection:
        raise RunError(f"{ref.name} has no pods. {_how_to_start(ref)}")
    api = KubeApi(deployed.connection, patience_seconds=_PATIENCE_SECONDS)
    # In a shared namespace, the name of each of the stack's objects starts with the server's.
    prefix = "" if deployed.owns_namespace else tuple(f"{name}-" for name in (deployed.server, *deployed.round))
    reader = LogReader(api, prefix=prefix, part=pod, tail=tail)
    if not follow and not reader.containers():
        raise RunError(f"{ref.name} has no pod{f' whose name contains {pod}' if pod else ''} in {api.namespace}.")
    yield from reader.new_lines()
    while follow:
        time.sleep(_POLL_SECONDS)
        yield from reader.new_lines()


class LogReader:
    """Reads the pods' new log lines. It polls, so that it also follows pods that start or restart later."""

    def __init__(self, api: KubeApi, *, prefix: str | tuple[str, ...], part: str, tail: int) -> None:
        self._api, self._prefix, self._part, self._tail = api, prefix, part, tail
        self._read_until: dict[tuple[str, str], str] = {}

    def containers(self) -> list[tuple[str, str]]:
        return [
            (name, container["name"])
            for pod in self._api.list("pods")
            if (name := pod["metadata"]["name"]).startswith(self._prefix) and self._part in name
            for container in (*pod["spec"].get("initContainers", []), *pod["spec"]["containers"])
        ]

    def new_lines(self) -> list[tuple[str, str]]:
        lines = []
        for pod, container in self.containers():
            since = self._read_until.get((pod, container), "")
            limit = {"sinceTime": since} if since else {"tailLines": str(self._tail)}
            for line in self._api.log(pod, container=container, timestamps="true", **limit).split("\n")[:-1]:
                stamp, _, text = line.partition(" ")
                if stamp > since:  # The API rounds `sinceTime` down to a second. Its stamps have a fixed width.
                    lines.append((stamp, pod, events.plain(text)))
                    self._read_until[pod, container] = stamp
        return [(pod, text) for _, pod, text in sorted(lines, key=lambda line: line[0])]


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
    deployed = _deployed(ref, progress)
    api = deployed and deployed.connection and KubeApi(deployed.connection, patience_seconds=_PATIENCE_SECONDS)
    if not deployed or not api or not deployed.server or api.get("services", deployed.service) is None:
        raise RunError(f"{ref.name} is not serving. {_how_to_start(ref)}")
    client, plan = ServerClient(ProxyTransport(api, deployed.service)), deployed.plan or ref.plan
    listed = list(listed_models(client.read(MODELS)))
    return RunningServer(
        client,
        model=listed[0] if listed else (plan or ref.require_plan()).deployment.model,
        simulated=is_simulated(own_health(client.read(HEALTH), workers_of(api, deployed.server))),
        context_length=plan.deployment.context_length if plan else None,
        image_url=ref.plan.benchmark.probe_image_url if ref.plan else None,
    )


def _deployed(ref: StackRef, progress: Progress) -> Deployed | None:
    with open_existing(ref, progress, lock=False) as stack:
        return stack.deployed() if stack else None


def _how_to_start(ref: StackRef) -> str:
    return f"Start it with `dynorig run {ref.shell_name} --keep{' --sandbox' if ref.on_sandbox else ''}`."
