"""The Pulumi program: takes the command's plan or reads the config, checks it, deploys it and exports the outputs."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import psutil
import pulumi

from dynorig.automation.state import PLAN_TYPE
from dynorig.checks.findings import check
from dynorig.clusters import kind_of
from dynorig.clusters.moves import refuse_move
from dynorig.config.invocation import Graph, Graphs, ProgramInvocation, refuse_sandbox_state
from dynorig.config.layers import LayerReader
from dynorig.config.merge import leaves
from dynorig.config.resolve import resolve
from dynorig.config.stack_file import REGION, config_layer, find_root, read_stack
from dynorig.config.yaml_text import read_yaml
from dynorig.program.stack import deploy_graphs, host_plan
from dynorig_components.benchmark import NO_HEADLINE
from dynorig_components.specs.serving import STACK_SECRET
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.secrets import SECRET_PREFIX

_SECRETS = ("hfToken", "pullCredentials")
_UNFINISHED: dict[str, Any] = {
    "endpoint": "",
    "metrics": {"valid": False, "problems": ["The last update did not finish."], "points": []},
    **NO_HEADLINE,
}


def main() -> None:
    # After a failed update Pulumi keeps each output that it was not given anew, so it is given these first.
    root = pulumi.runtime.get_root_resource()
    assert isinstance(root, pulumi.ComponentResource)
    root.register_outputs(_UNFINISHED)
    outputs = _UNFINISHED
    try:
        outputs = declare(ProgramInvocation.current())
    except (InputError, RunError) as error:
        raise pulumi.RunError(str(error)) from None
    finally:
        for name, value in outputs.items():
            pulumi.export(name, value)


def declare(invocation: ProgramInvocation) -> dict[str, Any]:
    root = invocation.root or find_root(Path.cwd()) or Path.cwd()
    graphs = _graphs(invocation, root)
    plan = host_plan(graphs)
    refuse_sandbox_state(plan.cluster.kind)
    kind, is_bare = kind_of(plan), invocation.plan_file is None
    if is_bare and not invocation.is_rehearsal:  # A command has compared its plan with the state already.
        refuse_move(_deployed_resources(), plan, down=f"dynorig down {plan.stack}")
    if not plan.parked:  # A stack that no longer fits must still be able to release its GPUs.
        findings = check(plan)
        findings.refuse()
        # A command has checked each graph of a round. The warnings on one would take it to have the pool to itself.
        for warning in [] if graphs[0].position else findings.problems:
            pulumi.log.warn(str(warning))
        minutes, profile = findings.estimate.gpu_minutes, pulumi.Config("aws").get("profile")
        kind.require_access(plan, minutes, pulumi.log.warn, profile=profile, from_scratch=is_bare)
    worker_values = {} if plan.parked else _worker_values(graphs)
    # A component's outputs reach the state even if the update fails. A setting may hold a secret that no check knows.
    kept = pulumi.Output.secret(plan.model_dump_json(exclude_unset=True))
    in_round = {graph.name: graph.position for graph in graphs if graph.position}
    record = {"json": kept, "round": in_round} if in_round else {"json": kept}
    pulumi.ComponentResource(PLAN_TYPE, "plan").register_outputs(record)
    config = pulumi.Config("dynorig")
    token: pulumi.Input[str] | None = config.get_secret("hfToken")
    return deploy_graphs(
        graphs,
        token=(os.environ.get("HF_TOKEN", "").strip() or None) if token is None else token,
        pull_credentials=config.get_secret("pullCredentials"),
        worker_values=worker_values,
        root=root,
        released_by_caller=invocation.releases_gpus,
        cluster_stays=invocation.cluster_stays,
    )


def _deployed_resources() -> list[dict[str, Any]]:
    """Returns the state's resources, with secrets encrypted. The SDK keeps them from a program; the CLI has them."""
    engine = next((parent.exe() for parent in psutil.Process().parents() if parent.name() == "pulumi"), "pulumi")
    stack, organization = pulumi.get_stack(), pulumi.get_organization()
    if organization != "organization":  # That is the name which a self-managed backend gives.
        stack = f"{organization}/{pulumi.get_project()}/{stack}"
    try:
        done = subprocess.run([engine, "stack", "export", "--stack", stack], capture_output=True, check=True)
        return (json.loads(done.stdout).get("deployment") or {}).get("resources") or []
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        pulumi.log.warn(
            f"The stack's state cannot be read, so a change of its cluster or PVC would not be refused. {error}"
        )
        return []


def _worker_values(graphs: list[Graph]) -> dict[str, str]:
    """Reads the workers' credentials. Only variables with the prefix count, so a recipe can ask for no other."""
    keys = {key for graph in graphs for key in graph.plan.deployment.secret_keys}
    values = {key: os.environ.get(SECRET_PREFIX + key, "") for key in sorted(keys)}
    if missing := [SECRET_PREFIX + key for key, value in values.items() if not value.strip()]:
        raise InputError(f"{', '.join(missing)}: is not set, and the server reads it from {STACK_SECRET}. Export it.")
    return values


def _graphs(invocation: ProgramInvocation, root: Path) -> list[Graph]:
    if invocation.stack_file:
        _refuse_settings_beyond(invocation.stack_file)
    if invocation.plan_file:
        return Graphs.model_validate_json(invocation.plan_file.read_bytes()).graphs
    stack, settings = pulumi.get_stack(), _settings()
    if (root / "stacks" / f"Pulumi.{stack}.yaml").is_file():
        read_stack(stack, root)  # Only the file shows what Pulumi has retyped.
    plan = resolve(stack, settings, root=root, sets=invocation.sets, sandbox=invocation.sandbox)
    return [Graph(plan=plan, results=root / "results" / plan.stack, title=plan.stack)]


def _refuse_settings_beyond(stack_file: Path) -> None:
    """Refuses settings from ESC and Pulumi.yaml. A command's plan lacks them, and could replace their cluster."""
    written = read_yaml(stack_file, stack_file.name)[0].get("config") or {}
    given, read = (set(leaves(config_layer(config, LayerReader()))) for config in (_settings(), written))
    if unread := sorted(".".join(path) for path in given - read - {(REGION,)}):
        raise InputError(
            f"{', '.join(unread)}: comes from Pulumi ESC or Pulumi.yaml, which dynorig's commands do not read."
            " Move it to the stack file, or use `pulumi up`."
        )


def _settings() -> dict[str, Any]:
    """All config but the secrets. Pulumi passes scalars as text, and maps and lists as JSON."""
    settings = {}
    for key, value in pulumi.runtime.config.get_config_env().items():
        name = key.removeprefix("dynorig:")
        is_secret = pulumi.runtime.config.is_config_secret(key)
        if name in _SECRETS and not is_secret:
            raise InputError(f"{name}: is in plain text. Set it again with `pulumi config set --secret {name}`.")
        if not is_secret:
            settings[key] = value
            if value.startswith(("{", "[")):
                with contextlib.suppress(ValueError):
                    settings[key] = json.loads(value)
        elif name != key and name not in _SECRETS:
            raise InputError(f"{name}: holds a secret, which results would show. Set it again without --secret.")
    return settings
