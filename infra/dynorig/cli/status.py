"""`dynorig status` and `dynorig smoke`."""

from dynorig.cli.options import Sandbox, Sets, Stack
from dynorig_perf.errors import RunError


def status(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Say what is on, what it costs and until when."""
    from dynorig.aws.prices import hourly_cost
    from dynorig.config.load import load_plan
    from dynorig.config.stack_file import find_root, read_stack

    plan = load_plan(stack, sets=sets or [], sandbox=sandbox)
    if plan.cluster.kind == "eks":
        from pathlib import Path

        from dynorig.aws import operations

        profile = read_stack(stack, find_root(Path.cwd())).config.get("aws:profile")
        print("\n".join(operations.status(plan, profile=profile).lines()))
        return

    from dynorig.lifecycle.session import open_session
    from dynorig_components.kube.api import KubeApi
    from dynorig_components.kube.release import workers_of

    with open_session(stack, plan, "look") as session:
        deployed = session and session.deployed()
        if not session or not deployed or not deployed.connection:
            print(f"{plan.stack}: nothing is deployed, and no GPU is on.")
            return
        workers = workers_of(KubeApi(deployed.connection, patience_seconds=10), deployed.server)
    if not workers:
        print(
            f"{plan.stack}: no worker is running, so no GPU is held. The volume stays until `{session.down_command}`."
        )
        return
    since = min(pod["metadata"]["creationTimestamp"] for pod in workers)
    gpus = sum(
        int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu", 0)) for pod in workers
    )
    cost = "simulated, at no cost" if session.sandbox else f"at {hourly_cost(plan) or 'a price that is not known'}"
    print(f"{plan.stack}: {len(workers)} workers hold {gpus} GPUs since {since}, {cost}.")
    print(f"There is no deadline on this cluster. `{session.down_command}` releases them.")


def smoke(stack: Stack, sets: Sets = None, sandbox: Sandbox = False) -> None:
    """Send one real chat completion to a stack that is up, and print the answer."""
    from dynorig.config.load import load_plan
    from dynorig.lifecycle.session import open_session
    from dynorig_components.kube.api import KubeApi
    from dynorig_components.kube.serving import complete_chat, read_service
    from dynorig_perf.job.readiness import is_simulated

    plan = load_plan(stack, sets=sets or [], sandbox=sandbox)
    with open_session(stack, plan, "look") as session:
        deployed = session and session.deployed()
        api = deployed and deployed.connection and KubeApi(deployed.connection, patience_seconds=10)
        if not session or not deployed or not api or api.get("services", deployed.service) is None:
            raise RunError(
                f"{plan.stack} is not serving. Start it with `dynorig run {stack} --keep{' --sandbox' * sandbox}`."
            )
        model = (read_service(api, deployed.service, "v1/models").get("data") or [{"id": plan.serving.model}])[0]["id"]
        answer = complete_chat(api, deployed.service, model)
        simulated = is_simulated(read_service(api, deployed.service, "health"))
        session.progress(f"{model} answered{' (simulated: mock workers make random text)' * simulated}:")
    print("".join(char if char.isprintable() or char == "\n" else "\ufffd" for char in answer))
