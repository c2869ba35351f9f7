"""The Pulumi program: reads the stack's config, checks it, deploys it and exports the outputs."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import pulumi

from dynorig.checks.findings import check
from dynorig.config.invocation import Invocation, refuse_sandbox_state
from dynorig.config.ladder import config_on_host
from dynorig.config.resolve import resolve
from dynorig.config.stack_file import find_root, read_stack
from dynorig.program.stack import deploy
from dynorig_perf.errors import InputError, RunError

_SECRETS = ("hfToken", "pullCredentials")
_UNFINISHED: dict[str, Any] = {
    "endpoint": "",
    "metrics": {"valid": False, "problems": ["The last update did not finish."], "points": []},
}


def main() -> None:
    # After a failed update Pulumi keeps each output that it was not given anew, so it is given these first.
    root = pulumi.runtime.get_root_resource()
    assert isinstance(root, pulumi.ComponentResource)
    root.register_outputs(_UNFINISHED)
    outputs = _UNFINISHED
    try:
        outputs = declare(Invocation.current(), pulumi.get_stack(), _settings())
    except (InputError, RunError) as error:
        raise pulumi.RunError(str(error)) from None
    finally:
        for name, value in outputs.items():
            pulumi.export(name, value)


def declare(invocation: Invocation, stack: str, settings: dict[str, Any]) -> dict[str, Any]:
    root = invocation.root or find_root(Path.cwd()) or Path.cwd()
    if (root / "stacks" / f"Pulumi.{stack}.yaml").is_file():
        read_stack(stack, root)  # Only the file shows what Pulumi has retyped.
    title = stack
    if invocation.settings_from:
        guest = read_stack(invocation.settings_from, find_root(root), cwd=root)
        settings, title = config_on_host(settings, guest), guest.name
    plan = resolve(stack, settings, root=root, sets=invocation.sets, sandbox=invocation.sandbox)
    refuse_sandbox_state(plan.cluster.kind)
    if not plan.parked:  # A stack that no longer fits must still be able to release its GPUs.
        findings = check(plan)
        findings.refuse()
        for warning in findings.problems:
            pulumi.log.warn(str(warning))
    config = pulumi.Config("dynorig")
    token: pulumi.Input[str] | None = config.get_secret("hfToken")
    return deploy(
        plan,
        token=(os.environ.get("HF_TOKEN", "").strip() or None) if token is None else token,
        pull_credentials=config.get_secret("pullCredentials"),
        results=invocation.out or root / "results" / title,
        run_folders=invocation.out is None,
        root=root,
        title=title,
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
