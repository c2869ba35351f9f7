"""`dynorig run` and `dynorig ladder`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack
from dynorig_perf.errors import InputError, RunError

if TYPE_CHECKING:
    from dynorig.config.plan import Plan
    from dynorig.lifecycle.run import Outcome
    from dynorig.lifecycle.session import Session

_UNPARKED = "parked=false"


def run(
    stack: Stack,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where result.json goes, in place of results/STACK/RUN-ID.")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the stack up, GPUs and all.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Measure finished points again.")] = False,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Check, deploy, measure, save the result and tear down."""
    from dynorig.config.load import load_plan

    sets = [*(sets or []), _UNPARKED]
    if again:
        sets.append(f"benchmark.rerun=at-{datetime.now(UTC):%Y%m%d-%H%M%S}")
    plan = _checked(load_plan(stack, sets=sets, sandbox=sandbox))
    if not plan.benchmark.enabled and not keep:
        raise InputError("benchmark.enabled: is false, so the GPUs would start only to be torn down. Pass --keep.")

    from dynorig.lifecycle.run import make_room, measure
    from dynorig.lifecycle.session import open_session

    with open_session(stack, plan, "keep" if keep else "run") as session:
        assert session
        if out:
            make_room(out)
        outcome = measure(session, sets, keep=keep, out=out and out.absolute())
        _finish(session, [outcome], keep=keep)


def ladder(
    stacks: Annotated[list[str], typer.Argument(help="Stacks for the same hardware. The first lends its cluster.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Also write a report: .html, .md or .csv.")
    ] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Run several stacks in turn on one model cache, and compare them."""
    from dynorig.cli.report import report
    from dynorig.config.ladder import ladder_plans
    from dynorig.lifecycle.run import measure
    from dynorig.lifecycle.session import open_session

    sets = [*(sets or []), _UNPARKED]
    if output and (output.suffix.lower() not in (".html", ".md", ".csv") or not output.absolute().parent.is_dir()):
        raise InputError(f"--output: cannot write {output}. Name a .html, .md or .csv file in a folder that exists.")
    plans = [_checked(plan) for plan in ladder_plans(stacks, sets=sets, sandbox=sandbox)]
    with open_session(stacks[0], plans[0], "run") as session:
        assert session
        outcomes = []
        for name, plan in zip(stacks, plans, strict=True):
            session.plan = plan
            outcomes.append(measure(session, sets, keep=False, out=None, rung=name))
            if session.interrupts.heard:
                break
        try:
            _finish(session, outcomes, keep=False)
        finally:
            if output and (folders := [outcome.folder for outcome in outcomes if outcome.folder]):
                report(folders, output=output)


def _checked(plan: "Plan") -> "Plan":
    from dynorig.checks.findings import check

    check(plan).refuse()
    return plan


def _finish(session: "Session", outcomes: list["Outcome"], *, keep: bool) -> None:
    from rich.console import Console

    from dynorig_perf import store
    from dynorig_perf.report.terminal import show

    last = outcomes[-1]
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    gpus = "Nothing is left, and no GPU is on."
    if keep:
        billing = "" if session.sandbox else ", and GPUs may be on"
        gpus = f"The stack is still up{billing}. `{session.down_command}` removes it."
    else:
        try:
            with session.interrupts.shielded(), session.progress.step("Tearing down"):
                last.teardown.destroy(last.deployed)
        except RunError as failure:
            failures, gpus = [*failures, failure], ""
    if folders := [outcome.folder for outcome in outcomes if outcome.folder]:
        show([store.load(folder) for folder in folders], Console())
    for folder in folders:
        session.progress(f"The result is in {folder / 'result.json'}")
    message = "\n".join(filter(None, [*map(str, failures), gpus]))
    if session.interrupts.heard:
        raise KeyboardInterrupt(message)
    if failures:
        raise (InputError if isinstance(failures[0], InputError) else RunError)(message)
    if keep:
        outputs = session.stack.outputs()
        session.progress(f"To reach the model on localhost: {outputs['portForward'].value}")
        session.progress(gpus, "yellow")
