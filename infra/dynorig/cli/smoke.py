"""`dynorig smoke`."""

from typing import Annotated

import typer

from dynorig.cli.options import Sandbox, Sets, Stack
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.text import printable


def smoke(
    stack: Stack,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Send this instead of a greeting.")] = None,
    probe: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this probe, or `all`, and exit 1 if it fails. Can be repeated."),
    ] = None,
    sets: Sets = None,
    sandbox: Sandbox = False,
) -> None:
    """Send a prompt to a running stack, and print the answer. With no option, also run the stack's probes."""
    from dynorig.cli.progress import Progress
    from dynorig.lifecycle.smoke import running_server
    from dynorig.lifecycle.stacks import find_stack
    from dynorig_perf.probes.run import describe

    names, progress = _probe_names(probe or []), Progress()
    ref = find_stack(stack, sets=sets or (), sandbox=sandbox)
    server = running_server(ref, progress)
    if prompt is not None or not probe:
        answer = server.ask(prompt)
        progress(f"{server.model} answered{' (simulated: mock workers make random text)' if server.simulated else ''}:")
        print(printable(answer, lines=True), flush=True)
    must_pass = True
    if prompt is None and not probe and ref.plan:
        names, must_pass = ref.plan.benchmark.probes, ref.plan.benchmark.on_probe_failure == "fail"
    results = server.probe(names)
    for result in results:
        # Without --probe, scripts read the answer alone from stdout.
        (print if probe else progress)(describe(result))
    if must_pass and (failed := [result.name for result in results if result.status == "failed"]):
        raise RunError(f"These probes failed: {', '.join(failed)}.")


def _probe_names(given: list[str]) -> list[str]:
    from dynorig.config.errors import one_of
    from dynorig_perf.probes.features import PROBES

    names = [name.strip().lower() for option in given for name in option.split(",")]
    for name in names:
        if name not in (*PROBES, "all"):
            raise InputError(f"--probe: {name!r} is not a probe. {one_of(name, [*PROBES, 'all'])}")
    return list(PROBES) if "all" in names else names
