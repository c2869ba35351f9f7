"""A Kubernetes deployment as the point runner's `Server`."""

import time
from collections.abc import Callable
from pathlib import Path

from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, Kind
from dynorig_perf.job.deployment import Deployment, Serving, passes_readiness_probes
from dynorig_perf.job.runtime import TransientError, say
from dynorig_perf.result import ColdStart
from dynorig_perf.runner.server import ServerStart

_USED, _HOLDS_PROMPTS = "used", "prompts"


class WatchedServer:
    restart_lag_seconds = 2.0
    """The kubelet checks its containers once a second, and then reports."""
    _serving: Serving

    def __init__(self, deployment: Deployment, markers: Path, timeout_minutes: int) -> None:
        """Files in `markers` tell later Jobs which worker pods have been used, and which have cached a workload."""
        self._deployment, self._markers, self._timeout_minutes = deployment, markers, timeout_minutes
        self._restarted = False
        self._api_error = ""

    def wait_until_serving(self, tick: Callable[[], None]) -> ServerStart:
        began, checked_at, shown = time.time(), 0.0, ""
        while True:
            tick()
            if self._deployment.answers() or time.time() > checked_at + 2:
                checked_at, found = time.time(), self._deployment.look()
                if isinstance(found, Serving):
                    break
                if time.time() > began + self._timeout_minutes * 60:
                    raise RunError(
                        f"The deployment did not serve within {self._timeout_minutes} minutes: {found}. See its logs."
                    )
                if found != shown:
                    shown = found
                    say(str(Event(Kind.WAITING, f"Waiting: {found}")))
            time.sleep(0.1)
        self._serving = found
        # The start of workers that an earlier run used is not this run's cost.
        since = began if self._restarted or self._is_marked(_USED) else found.created_at
        self._mark(_USED)
        if self._restarted:
            self._mark(_HOLDS_PROMPTS)
        return ServerStart(since, found.simulated, self._deployment.images(found))

    def verify(self) -> bool:
        try:
            disturbance = self._deployment.disturbance(self._serving)
        except TransientError as error:
            if str(error) != self._api_error:
                self._api_error = str(error)
                say(self._api_error)
            return False
        if disturbance:
            raise RunError(f"{disturbance} during the benchmark. See its logs, and run again.")
        return True

    def is_alive(self) -> bool:
        """A container that died cannot answer, and its replacement takes longer to be ready than to be reported."""
        return passes_readiness_probes(self._serving.pods)

    def reserve_cold_cache(self, before_restart: Callable[[], None]) -> ColdStart:
        if not self._is_marked(_HOLDS_PROMPTS):
            self._mark(_HOLDS_PROMPTS)
            return "freshWorkers"
        before_restart()
        say("Restarting the workers, because their caches hold these prompts")
        self._deployment.restart_workers(self._serving)
        self._restarted = True
        return "restartedWorkers"

    def _mark(self, use: str) -> None:
        for marker in self._marker_files(use):
            marker.touch()

    def _is_marked(self, use: str) -> bool:
        return any(marker.exists() for marker in self._marker_files(use))

    def _marker_files(self, use: str) -> list[Path]:
        return [self._markers / f"worker-{pod['metadata']['uid']}.{use}" for pod in self._serving.workers]
