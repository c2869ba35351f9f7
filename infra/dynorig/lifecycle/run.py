"""`run` and `ladder`: check, deploy, measure, save the result and tear down."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from dynorig.checks.findings import check
from dynorig.clusters import kind_of
from dynorig.config.load import ladder_plans, load_settings
from dynorig.lifecycle.folders import locked, prepare_out, require_writable
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.rounds import RunRequest
from dynorig.lifecycle.runner import Summary, running
from dynorig.lifecycle.stacks import StackRef, open_for_deploying
from dynorig.progress import Progress
from dynorig_perf.errors import InputError

_UNPARKED = "parked=false"


def run(
    stack: str,
    progress: Progress,
    interrupts: Interrupts,
    *,
    sets: Sequence[str] = (),
    sandbox: bool = False,
    keep: bool = False,
    again: bool = False,
    out: Path | None = None,
) -> Summary:
    """Runs one stack. Raises only if nothing was deployed; later failures are in the summary."""
    sets = [*sets, _UNPARKED]
    if again:
        sets.append(f"benchmark.rerun=at-{datetime.now(UTC):%Y%m%d-%H%M%S}")
    ref = StackRef.of(load_settings(stack, sets=sets, sandbox=sandbox))
    plan = ref.require_plan()
    if not plan.benchmark.enabled and not keep:
        raise InputError("benchmark.enabled: is false, so the GPUs would start only to be torn down. Pass --keep.")
    return run_in_turn(ref, [RunRequest(plan, out=out and out.absolute())], progress, interrupts, keep=keep)


def ladder(
    stacks: Sequence[str],
    progress: Progress,
    interrupts: Interrupts,
    *,
    sets: Sequence[str] = (),
    sandbox: bool = False,
) -> Summary:
    """Runs each stack's recipe and settings on the first stack's cluster, volume and GPU pool."""
    rungs = [load_settings(stack, sets=[*sets, _UNPARKED], sandbox=sandbox) for stack in stacks]
    plans = zip(rungs, ladder_plans(rungs), strict=True)
    requests = [RunRequest(plan, result_name=rung.file.name) for rung, plan in plans]
    return run_in_turn(StackRef.of(rungs[0]), requests, progress, interrupts)


def run_in_turn(
    ref: StackRef, requests: Sequence[RunRequest], progress: Progress, interrupts: Interrupts, *, keep: bool = False
) -> Summary:
    """Checks every request and every result folder, and then measures the requests one after another."""
    minutes = []
    for request in requests:
        findings = check(request.plan)
        findings.refuse()
        minutes.append(findings.estimate.gpu_minutes)
    # The program checks this again, and gives the warnings. Its refusal would tear a parked stack down.
    plan, total = ref.require_plan(), None if None in minutes else sum(filter(None, minutes))
    profile = ref.file.config.get("aws:profile")
    kind_of(plan).require_access(plan, total, lambda _: None, profile=profile, from_scratch=True)
    with ExitStack() as held:
        for request in requests:
            if request.out:
                held.enter_context(locked(request.out))
            elif request.plan.benchmark.enabled:
                folder = ref.root / "results" / (request.result_name or ref.name)
                require_writable(folder, "Fix that, or pass --out DIR.")
        with open_for_deploying(ref, progress, keep=keep) as stack, running(stack, interrupts, keep=keep) as runner:
            for position, request in enumerate(requests, start=1):
                if request.out:
                    prepare_out(request.out, progress)
                runner.measure([request], last=position == len(requests))
    return runner.summary
