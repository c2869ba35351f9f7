"""Opens a Pulumi stack: the user's own, or a scratch copy with a CLI, backend and passphrase of its own."""

import os
import secrets
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from pulumi import automation

from dynorig import tools
from dynorig.automation.pulumi_cli import Engine
from dynorig.config.invocation import INVOCATION_VARIABLE, Invocation
from dynorig.config.stack_file import StackFile
from dynorig.tools.folders import state_home
from dynorig_perf.errors import InputError, RunError

_MAIN = "from dynorig.program import main\n\nmain()\n"


def scratch_stack(
    folder: Path,
    stack_file: StackFile,
    *,
    root: Path,
    sets: Sequence[str] = (),
    path: Sequence[Path] = (),
    python: str = sys.executable,
    env: Mapping[str, str] | None = None,
    progress: tools.Progress = lambda _: None,
) -> automation.Stack:
    """Touches no tracked file and no real state. Plugins are found on `path`."""
    cli = tools.pulumi_bin(progress)
    project = _generated_project(folder / "project", stack_file, root)
    variables = scratch_variables(folder, [*path, cli]) | {
        "PULUMI_PYTHON_CMD": python,
        INVOCATION_VARIABLE: Invocation(root=root, sets=list(sets)).model_dump_json(),
        **(env or {}),
    }
    return _open(stack_file.name, project, cli / "pulumi", variables)


def scratch_variables(folder: Path, path: Sequence[Path]) -> dict[str, str]:
    (folder / "state").mkdir(parents=True, exist_ok=True)
    passphrase = folder / "passphrase"
    if not passphrase.exists():
        passphrase.touch(mode=0o600)
        passphrase.write_text(secrets.token_urlsafe())
    return {
        "PATH": os.pathsep.join([*map(str, path), os.environ.get("PATH", os.defpath)]),
        "PULUMI_BACKEND_URL": f"file://{folder / 'state'}",
        "PULUMI_HOME": str(folder / "home"),
        "PULUMI_CONFIG_PASSPHRASE": passphrase.read_text(),
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def user_stack(stack_file: StackFile, *, root: Path, create: bool, progress: tools.Progress) -> automation.Stack | None:
    """The stack that bare Pulumi sees. None if it does not exist and is not to be created."""
    own = shutil.which("pulumi")
    cli = Path(own) if own else tools.pulumi_bin(progress) / "pulumi"
    path = [os.environ.get("PATH", os.defpath), str(cli.parent), str(tools.kubernetes_plugin_bin(progress))]
    variables = {"PATH": os.pathsep.join(path), "PULUMI_PYTHON_CMD": sys.executable}
    # A stack's name is one of a kind in its backend, so outside a project its salt has one home too.
    project = root if stack_file.path else _generated_project(state_home() / "project", stack_file, root)
    try:
        return _open(stack_file.name, project, cli, variables, create=create)
    except automation.StackNotFoundError:
        return None
    except automation.CommandError as error:
        raise explained(error) from None


def explained(error: automation.CommandError) -> InputError | RunError:
    """The CLI's own complaint, without the Automation API's wrapping."""
    complaint = str(error).partition("stderr:")[2].strip().removeprefix("error: ")
    if "PULUMI_ACCESS_TOKEN" in complaint:
        return InputError(
            "Pulumi has no login, so there is nowhere to keep the stack's state. For a local one, run"
            " `pulumi login --local` (or export PULUMI_BACKEND_URL=file://~), and export PULUMI_CONFIG_PASSPHRASE."
        )
    if "passphrase" in complaint:
        return InputError(f"Pulumi: {complaint}\nExport the stack's passphrase as PULUMI_CONFIG_PASSPHRASE.")
    return RunError(f"Pulumi: {complaint or 'it ended with no message.'}")


def _open(
    name: str, project: Path, cli: Path, variables: Mapping[str, str], *, create: bool = True
) -> automation.Stack:
    workspace = automation.LocalWorkspace(work_dir=str(project), env_vars=dict(variables), pulumi_command=Engine(cli))
    return (automation.Stack.create_or_select if create else automation.Stack.select)(name, workspace)


def _generated_project(folder: Path, stack_file: StackFile, root: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "Pulumi.yaml").write_text("name: dynorig\nruntime: python\n")
    own_main = root / "infra" / "__main__.py"
    (folder / "__main__.py").write_bytes(
        own_main.read_bytes() if stack_file.path and own_main.is_file() else _MAIN.encode()
    )
    copy = folder / f"Pulumi.{stack_file.name}.yaml"
    kept = yaml.safe_load(copy.read_text(encoding="utf-8")) if copy.exists() else {}  # Its salt.
    copy.write_text(yaml.safe_dump(kept | {"config": stack_file.config}), encoding="utf-8")
    return folder
