"""Tells pods that can never start from pods that are only slow."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from dynorig_components.kube.api import KubeApi, Object
from dynorig_components.manifests.pods import GPU
from dynorig_perf.errors import RunError

GRACE_SECONDS = 45
"""How long a problem that may be temporary is tolerated."""
PROVISIONING_SECONDS = 900
"""How long a volume or a node that is on its way may take."""

_FINAL_PULL_ERROR = re.compile(r"not found|unauthorized|denied|forbidden|no match for platform", re.IGNORECASE)
_PULL_ERRORS = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_SETUP_ERRORS = {"FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"}
_BUSY = re.compile(r"Insufficient |Too many pods")
_GPU_QUOTA = re.compile(rf"limited: .*?{re.escape(GPU)}=(\d+)(?:,|$)")
_OR_WAIT = "On a busy cluster, cluster.waitForCapacity waits for the workers' turn."


@dataclass(frozen=True)
class PodProblem:
    """Why a pod does not start, and for how long that is tolerated."""

    kind: str
    cause: str
    remedy: str
    grace_seconds: float = 0
    container: str = ""
    """The container whose log shows the cause."""
    lacks_capacity: bool = False
    """It passes when others free what the pod needs."""


class Timers:
    """Measures how long each of several conditions has held without a break."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._since: dict[str, float] = {}

    def has_lasted(self, name: str, holds: bool, seconds: float) -> bool:
        if not holds:
            self._since.pop(name, None)
        return holds and self._clock() - self._since.setdefault(name, self._clock()) > seconds

    def fail_if_lasting(self, name: str, problem: str | None, seconds: float) -> None:
        if self.has_lasted(name, bool(problem), seconds):
            raise RunError(problem)


def container_statuses(pod: Object) -> list[Object]:
    """The statuses of the containers in the order they start, without the init containers that have finished."""
    status = pod.get("status", {})
    starting = [each for each in status.get("initContainerStatuses", []) if not each.get("ready")]
    return [*starting, *status.get("containerStatuses", [])]


def unready_container(pod: Object) -> Object:
    return next((each for each in container_statuses(pod) if not each.get("ready")), {})


def crash(container: str, ended: Object) -> PodProblem:
    """Describes a container's end from its `terminated` state."""
    if ended.get("reason") == "OOMKilled" or ended.get("exitCode") == 137:
        how = "OOMKilled" if ended.get("reason") == "OOMKilled" else "exit code 137: out of memory, or a failed probe"
        cause, remedy = f"was killed ({how})", "Lower the engine's memory settings or raise its request."
    else:
        detail = f": {ended['message']}" if ended.get("reason") == "StartError" else ""
        cause, remedy = f"crashed with exit code {ended.get('exitCode')}{detail}", "Correct what its log names."
    return PodProblem("crash", cause, remedy, container=container)


def failure(api: KubeApi, pod: str, problem: PodProblem) -> RunError:
    log = _last_lines(api, pod, problem.container) if problem.container else ""
    return RunError(f"Pod {pod} {problem.cause.rstrip('.')}.\n{log}{problem.remedy}")


class Triage:
    """Follows some pods through one wait, and raises as soon as one of them can never start."""

    def __init__(
        self,
        api: KubeApi,
        owner: str,
        *,
        gpus: int = 0,
        waits_for_capacity: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`gpus` is what the pods need together. With `waits_for_capacity`, the caller decides when to give up."""
        self._gpus, self._waits_for_capacity = gpus, waits_for_capacity
        self._api, self._owner, self._clock = api, owner, clock
        self._since: dict[tuple[str, str], float] = {}
        self._restarts: dict[str, int] = {}
        self.events: list[Object] = []
        """The namespace's, as they were last read while a pod was starting."""
        self._events_read = clock()
        self.tolerated: str | None = None
        """The cause of a problem that the last `examine` found, and that may still pass."""
        self.queued: str | None = None
        """With `waits_for_capacity`, what a pod was waiting for in the last `examine`."""

    def examine(self, pods: list[Object], *, expected: int = 1, room_is_coming: bool = False) -> None:
        """Raises if a pod can never start. `room_is_coming` tolerates unschedulable ones, as while nodes join."""
        starting = len(pods) < expected or any(pod.get("status", {}).get("phase") == "Pending" for pod in pods)
        if starting and self._clock() - self._events_read > 3:
            self.events, self._events_read = self._api.list("events"), self._clock()
        found: dict[str, PodProblem] = {}
        for pod in pods:
            restarts = sum(c.get("restartCount", 0) for c in container_statuses(pod))
            before = self._restarts.setdefault(pod["metadata"]["uid"], restarts)
            problem = _problem_of(pod, self.events, restarts_before=before)
            if problem and not (room_is_coming and problem.kind == "scheduling"):
                found[pod["metadata"]["name"]] = problem
        if len(pods) < expected and not room_is_coming and (rejection := self._creation_error()):
            found[self._owner] = rejection
        queued = [name for name, problem in found.items() if problem.lacks_capacity and self._waits_for_capacity]
        self.queued = next((f"pod {name} {found[name].cause.rstrip('.')}" for name in queued), None)
        found = {name: problem for name, problem in found.items() if name not in queued}
        self.tolerated = next((problem.cause for problem in found.values()), None)
        now = self._clock()
        self._since = {key: self._since.get(key, now) for key in ((name, each.kind) for name, each in found.items())}
        for name, problem in found.items():
            if now - self._since[name, problem.kind] >= problem.grace_seconds:
                raise failure(self._api, name, problem)

    def _creation_error(self) -> PodProblem | None:
        # Events outlive their cause, so only the latest counts.
        for event in sorted(self.events, key=lambda each: each.get("lastTimestamp") or "", reverse=True):
            if event.get("reason") == "FailedCreate" and event["involvedObject"]["name"].startswith(self._owner):
                message, remedy = event.get("message", ""), "Check the namespace's quotas and Pod Security level."
                limit = _GPU_QUOTA.search(message)
                in_use = "exceeded quota" in message and not (limit and int(limit[1]) < self._gpus)
                remedy = f"{remedy} {_OR_WAIT}" if in_use else remedy
                cause = f"cannot be created: {message}"
                return PodProblem("rejected", cause, remedy, GRACE_SECONDS, lacks_capacity=in_use)
        return None


def _problem_of(pod: Object, events: list[Object], *, restarts_before: int = 0) -> PodProblem | None:
    status = pod.get("status", {})
    for container in container_statuses(pod):
        if found := _container_problem(container, restarts_before):
            return found
    if status.get("phase") == "Failed":
        return PodProblem("failed", f"failed ({status.get('reason')}): {status.get('message')}", "Check its node.")
    if found := _probe_problem(pod):
        return found
    reasons = {e.get("reason"): e for e in events if e["involvedObject"].get("uid") == pod["metadata"]["uid"]}
    for condition in status.get("conditions", []):
        if condition.get("reason") == "Unschedulable":
            return _scheduling_problem(condition.get("message", ""), set(reasons), events)
    if found := _queue_problem(pod):
        return found
    if status.get("phase") == "Pending" and not reasons.keys() & {"Pulling", "Pulled"}:
        for reason in _SETUP_ERRORS & reasons.keys():
            cause = f"cannot be set up ({reason}): {reasons[reason].get('message')}"
            return PodProblem("setup", cause, "Check the volume's driver and the node's network.", 2 * GRACE_SECONDS)
    return None


def _container_problem(container: Object, restarts_before: int) -> PodProblem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _PULL_ERRORS:
        final = reason == "InvalidImageName" or _FINAL_PULL_ERROR.search(message)
        return PodProblem(
            "pull",
            f"cannot pull {container['image']} ({reason}): {message}",
            "Check the image's name and tag; a private image needs pullCredentials or cluster.pullSecret.",
            0 if final else GRACE_SECONDS,
        )
    if reason in {"CreateContainerConfigError", "CreateContainerError"}:
        return PodProblem("create", f"cannot start ({reason}): {message}", "Correct what it names.", GRACE_SECONDS)
    ended = state.get("terminated") if state.get("terminated", {}).get("exitCode") else None
    if not ended and (reason == "CrashLoopBackOff" or container.get("restartCount", 0) > restarts_before):
        ended = container.get("lastState", {}).get("terminated", {})
    if ended is None or container.get("ready"):
        return None
    return crash(container.get("name", "main"), ended)


def _last_lines(api: KubeApi, pod: str, container: str) -> str:
    # Once the kubelet has removed the previous container, it returns an error text in place of its log.
    tail = {"container": container, "tailLines": "15"}
    earlier = api.log(pod, previous="true", **tail)
    log = api.log(pod, **tail) if not earlier or earlier.startswith("unable to") else earlier
    return "Its last log lines:\n" + "".join(f"  | {line[:400]}\n" for line in log.splitlines()) if log else ""


def _probe_problem(pod: Object) -> PodProblem | None:
    """Finds a probe whose named port is missing. The kubelet only logs that, and the pod stays unready."""
    for container in pod.get("spec", {}).get("containers", []):
        names = {port.get("name") for port in container.get("ports", [])}
        for probe in ("startupProbe", "readinessProbe"):
            for action in ("httpGet", "tcpSocket"):
                port = container.get(probe, {}).get(action, {}).get("port")
                if isinstance(port, str) and port not in names:
                    cause = f"can never be ready: the {probe} of {container['name']} uses the port named {port}"
                    return PodProblem("probe", f"{cause}, which it lacks", "Add that port, or correct the probe.")
    return None


def _queue_problem(pod: Object) -> PodProblem | None:
    spec = pod.get("spec", {})
    if gates := ", ".join(gate["name"] for gate in spec.get("schedulingGates", [])):
        cause, remedy = f"is queued behind the scheduling gate {gates}", f"Check that queue. {_OR_WAIT}"
        return PodProblem("scheduling", cause, remedy, PROVISIONING_SECONDS, lacks_capacity=True)
    scheduler = spec.get("schedulerName", "default-scheduler")
    if scheduler != "default-scheduler" and not spec.get("nodeName"):
        cause, remedy = f"has no answer from the scheduler {scheduler}", f"Check that it is installed. {_OR_WAIT}"
        return PodProblem("scheduling", cause, remedy, 2 * GRACE_SECONDS, lacks_capacity=True)
    return None


def _scheduling_problem(message: str, own_reasons: set[str | None], events: list[Object]) -> PodProblem:
    errors = [event.get("message", "") for event in events if event.get("reason") == "ProvisioningFailed"]
    unbound = "unbound" in message
    scaling_up = bool(own_reasons & {"TriggeredScaleUp", "Nominated"})
    busy = scaling_up or bool(_BUSY.search(message))
    remedy = "Check the nodes' free GPUs, memory, labels and taints against serving, hardware and cluster.tolerations."
    return PodProblem(
        "scheduling",
        f"cannot be scheduled: {message} {errors[-1] if unbound and errors else ''}".strip(),
        f"{remedy} {_OR_WAIT}" if busy else remedy,
        PROVISIONING_SECONDS if scaling_up or (unbound and not errors) else GRACE_SECONDS,
        lacks_capacity=busy,
    )
