"""`dynorig sandbox`: a sandbox that stays up, for kubectl and bare Pulumi."""

import re
import shlex
import sys
from pathlib import Path

import typer

from dynorig_perf.errors import RunError

app = typer.Typer(help="Keep a sandbox running for bare `pulumi up -s sandbox`.", no_args_is_help=True)

_STACK = "sandbox"
_EXAMPLE = "config: {dynorig:recipe: b200, dynorig:cluster: {kind: sandbox}}"


@app.command()
def setup() -> None:
    """Install the sandbox's tools now, rather than on first use."""
    from dynorig.progress import Progress
    from dynorig.sandbox import launch
    from dynorig.sandbox.support import require_support
    from dynorig.tools.installers import pulumi_bin

    progress = Progress()
    pulumi_bin(progress)
    try:
        require_support()
    except RunError as reason:
        progress(str(reason), "yellow")  # Real stacks need no sandbox.
        return
    launch.install(progress)


@app.command()
def up() -> None:
    """Start a sandbox, create the stack `sandbox`, and print the exports: eval "$(dynorig sandbox up)"."""
    from dynorig.automation.workspace import scratch_variables
    from dynorig.config.invocation import SANDBOX_VARIABLE
    from dynorig.config.stack_file import find_root
    from dynorig.lifecycle.stacks import HELD, open_for_deploying, sandbox_stack
    from dynorig.progress import Progress
    from dynorig.tools.installers import pulumi_bin
    from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin

    ref, project = sandbox_stack(_STACK), find_root(Path.cwd())
    with open_for_deploying(ref, Progress(), keep=True) as stack:
        assert stack.sandbox
        folder, progress = stack.sandbox.folder, stack.progress
        if not (folder / HELD).exists():
            _forget_salt(project)
            (folder / HELD).touch()
        path = [pulumi_bin(progress), kubernetes_plugin_bin(progress), stack.sandbox.kubectl_bin]
        variables = scratch_variables(folder / "pulumi", [*path, Path(sys.executable).parent])
        variables |= {"KUBECONFIG": str(stack.sandbox.kubeconfig), SANDBOX_VARIABLE: str(folder)}
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    usage = "try `pulumi up -s sandbox`" if project and ref.file.path else "kubectl reaches it"
    progress(f"The sandbox is up. After these exports, {usage}; `dynorig sandbox down` ends it.")
    if not (project and ref.file.path):
        progress(f"Bare Pulumi also needs a project (`dynorig init`) and stacks/Pulumi.{_STACK}.yaml: {_EXAMPLE}")


@app.command()
def down() -> None:
    """Stop every sandbox that this project has left running. Results stay."""
    from dynorig.config.stack_file import find_root
    from dynorig.progress import Progress
    from dynorig.sandbox.handle import attach
    from dynorig.tools.cache import kept_sandboxes

    progress, root = Progress(), find_root(Path.cwd())
    running = [found for folder in kept_sandboxes(root or Path.cwd()).glob("*") if (found := attach(folder))]
    for sandbox in running:
        sandbox.stop()
    _forget_salt(root)
    progress(
        "The sandbox is stopped. Open a new shell to be rid of its exports." if running else "No sandbox is running."
    )


def _forget_salt(root: Path | None) -> None:
    """Removes the salt that bare Pulumi writes to the stack file. It matches only an earlier sandbox's passphrase."""
    if root is None:
        return
    file = root / "stacks" / f"Pulumi.{_STACK}.yaml"
    if file.is_file() and (text := file.read_bytes()) != (clean := re.sub(rb"(?m)^encryptionsalt:.*\n?", b"", text)):
        file.write_bytes(clean)
