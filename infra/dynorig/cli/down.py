"""`dynorig down` and `dynorig park`."""

from dynorig.cli.options import Sandbox, Sets, Stack
from dynorig_perf.errors import RunError


def down(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Release the GPUs, save the results and destroy everything else."""
    from dynorig.config.load import load_plan
    from dynorig.lifecycle.teardown import released

    plan = load_plan(stack, sets=sets or [], sandbox=sandbox)
    with released(stack, plan, f"Tearing down {plan.stack}") as found:
        if found:
            _, teardown, deployed = found
            teardown.destroy(deployed)


def park(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Release the GPUs, and keep the cluster and the downloaded model for a later run."""
    from pulumi.automation import ConfigValue

    from dynorig.config.load import load_plan
    from dynorig.lifecycle.teardown import released

    sets = [*(sets or []), "parked=true"]
    plan = load_plan(stack, sets=sets, sandbox=sandbox)
    with released(stack, plan, f"Parking {plan.stack}") as found:
        if not found:
            return
        session, teardown, deployed = found
        if deployed.is_empty:
            session.progress(f"Nothing of {plan.stack} is deployed.")
            return
        session.stack.set_config("dynorig:parked", ConfigValue("true"))
        session.tell_program(sets)
        try:
            session.updates.up()
        except RunError as failure:
            raise RunError(f"{failure}\n{teardown.gpu_state}") from None
        session.progress(f"Parked: no GPU is on, and the rest stays until `{session.down_command}`.", "bold")
