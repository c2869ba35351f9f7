"""`dynorig down` and `dynorig park`."""

from dynorig.cli.options import Sandbox, Sets, Stack
from dynorig_perf.errors import RunError


def down(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Release the GPUs, save the results and destroy everything else."""
    from dynorig.cli.session import open_session
    from dynorig.cli.teardown import Teardown, report_absence
    from dynorig.config.load import load_plan

    plan = load_plan(stack, sets=sets or [], sandbox=sandbox)
    with open_session(stack, plan, "change") as session:
        if session is None:
            report_absence(plan)
            return
        teardown = Teardown(session)
        with session.interrupts.shielded(), session.progress.step(f"Tearing down {plan.stack}"):
            deployed = session.recovered()
            if folder := teardown.release_and_save(deployed):
                session.progress(f"The result is in {folder / 'result.json'}")
            teardown.destroy(deployed)


def park(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Release the GPUs, and keep the cluster and the downloaded model for a later run."""
    from pulumi.automation import ConfigValue

    from dynorig.cli.session import open_session
    from dynorig.cli.teardown import Teardown, report_absence
    from dynorig.config.load import load_plan

    sets = [*(sets or []), "parked=true"]
    plan = load_plan(stack, sets=sets, sandbox=sandbox)
    with open_session(stack, plan, "change") as session:
        if session is None or (deployed := session.recovered()).is_empty:
            report_absence(plan)
            return
        teardown = Teardown(session)
        with session.interrupts.shielded(), session.progress.step(f"Parking {plan.stack}"):
            if folder := teardown.release_and_save(deployed):
                session.progress(f"The result is in {folder / 'result.json'}")
            session.stack.set_config("dynorig:parked", ConfigValue("true"))
            session.tell_program(sets)
            try:
                session.updates.up()
            except RunError as failure:
                raise RunError(f"{failure}\n{teardown.gpu_state}") from None
        session.progress(f"Parked: no GPU is on, and the rest stays until `{session.down_command}`.", "bold")
