"""One `up` of a run, from which the GPUs are released the moment that the benchmark is done with them."""

import contextlib
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dynorig.automation.state import Deployed
from dynorig.automation.updates import LockedError
from dynorig.cli.signals import Abandoned
from dynorig.lifecycle.session import Session
from dynorig.lifecycle.teardown import Teardown
from dynorig_components.kube.failures import GPU_STATE
from dynorig_components.kube.serving import SERVING
from dynorig_perf import events
from dynorig_perf.errors import InputError, RunError


@dataclass(frozen=True)
class Outcome:
    teardown: Teardown
    deployed: Deployed
    folder: Path | None
    """Of this run's result. An earlier run's never stands in for it."""
    failure: BaseException | None


def measure(session: Session, sets: Sequence[str], *, keep: bool, out: Path | None, rung: str | None = None) -> Outcome:
    before = session.recovered()
    if session.file.config.get("dynorig:parked") is not None:
        session.stack.remove_config("dynorig:parked")
    session.tell_program([*sets], out=out, rung=rung)
    teardown = Teardown(session)
    early = _EarlyRelease(session, teardown)
    session.updates.on_line = (lambda _: None) if keep else early.hear
    failure: BaseException | None = None
    try:
        with session.progress.step(f"Deploying {rung or session.plan.stack}"), session.interrupts.updating():
            # An earlier release went past Pulumi, which has to learn of it.
            session.updates.up(refresh=not before.is_empty)
    except (Abandoned, LockedError):
        raise
    except (KeyboardInterrupt, InputError, RunError) as error:
        failure = KeyboardInterrupt() if session.interrupts.heard else _explained(session, error, keep=keep)
    with session.interrupts.shielded():
        deployed = session.deployed()
        folder = _save(teardown, deployed) if keep else teardown.release_and_save(deployed)
    is_earlier = (
        failure and before.collection and deployed.collection and before.collection.uid == deployed.collection.uid
    )
    return Outcome(teardown, deployed, None if is_earlier else folder, failure)


def make_room(out: Path) -> None:
    """Moves an earlier result into `earlier/`, so that it is neither lost nor taken for this run's."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if (out / "result.json").exists():
            aside = out / "earlier" / str(len(list(out.glob("earlier/*"))) + 1)
            aside.mkdir(parents=True)
            for name in ("result.json", "points", "warmups"):
                if (out / name).exists():
                    shutil.move(out / name, aside)
        (probe := out / ".writable").touch()
        probe.unlink()
    except OSError as error:
        raise InputError(f"--out: cannot write to {out}: {error.strerror}. Choose another folder.") from None


def _save(teardown: Teardown, deployed: Deployed) -> Path | None:
    with contextlib.suppress(RunError):  # The update has already said what is wrong with the cluster.
        return teardown.save_results(deployed)
    return None


def _explained(session: Session, error: BaseException, *, keep: bool) -> BaseException:
    """A wait's word on the GPUs no longer holds once they have been released."""
    lines = [line for line in str(error).splitlines() if keep or not line.startswith(GPU_STATE)]
    if session.plan.cluster.kind == "eks":
        from dynorig.aws import operations

        with contextlib.suppress(RunError):
            lines += filter(None, [operations.explain_failure(session.plan, str(error), profile=session.aws_profile)])
    return type(error)("\n".join(lines))


class _EarlyRelease:
    def __init__(self, session: Session, teardown: Teardown) -> None:
        self._session, self._teardown = session, teardown
        self._idle = threading.Event()
        self._armed = False

    def hear(self, line: str) -> None:
        # Reading the state takes a second, so that is done while the benchmark still runs.
        if not self._armed and SERVING in line:
            self._armed = True
            threading.Thread(target=self._release, daemon=True).start()
        if (event := events.parse(line)) and event.kind is events.Kind.GPUS_IDLE:
            self._idle.set()

    def _release(self) -> None:
        with contextlib.suppress(InputError, RunError):  # The teardown tries again, and reports.
            deployed = self._session.deployed()
            self._idle.wait()
            self._teardown.release(deployed)
