"""Opens a Pulumi stack: the user's own, or a scratch copy with a CLI, backend and passphrase of its own."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import yaml
from pulumi import automation
from pulumi.automation.errors import create_command_error
from semver import VersionInfo

from dynorig.automation.state import secrets_settings
from dynorig.config.invocation import INVOCATION_VARIABLE, ProgramInvocation
from dynorig.config.stack_file import PROGRAM, StackFile, find_root
from dynorig.tools.cache import state_home
from dynorig.tools.installers import PULUMI_VERSION, pulumi_bin
from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.events import Printer

_UPDATES = {"up", "preview", "refresh", "destroy"}
_running_updates: set[subprocess.Popen[str]] = set()


class PulumiCli(automation.PulumiCommand):
    """Runs the Pulumi CLI in a session of its own, which dynorig can interrupt and which ends with it."""

    def __init__(self, program: Path, version: str = "") -> None:
        """Without `version`, the program is asked for it."""
        self.command = str(program)
        self.commands_run = 0
        version = version or self.run(["version"], str(program.parent), {"PULUMI_SKIP_UPDATE_CHECK": "true"}).stdout
        self.version = VersionInfo.parse(version.strip().removeprefix("v"))

    def run(
        self,
        args: list[str],
        cwd: str,
        additional_env: Mapping[str, str],
        on_output: Callable[[str], object] | None = None,
        on_error: Callable[[str], object] | None = None,
    ) -> automation.CommandResult:
        """Collects the output without streaming it, because progress comes from Pulumi's events."""
        self.commands_run += 1
        is_update = bool(_UPDATES.intersection(args))
        # The Kubernetes provider copies the kubeconfig, with its token, to a temporary file and never removes it.
        with (
            tempfile.TemporaryDirectory(prefix="dynorig-pulumi-", ignore_cleanup_errors=True) as temporary,
            subprocess.Popen(
                [self.command, "--non-interactive", *args],
                cwd=cwd,
                env={**os.environ, **additional_env, "TMPDIR": temporary},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            ) as process,
        ):
            if is_update:
                _running_updates.add(process)
            try:
                with _reaper(process.pid, temporary) if is_update else nullcontext():
                    stdout, stderr = process.communicate()
            finally:
                _running_updates.discard(process)
        result = automation.CommandResult(stdout=stdout.rstrip(), stderr=stderr.rstrip(), code=process.returncode)
        if result.code:
            raise create_command_error(result)
        return result


def interrupt_updates() -> bool:
    """Asks a running update to stop once its current steps end. Returns False if none is running."""
    running = list(_running_updates)
    for process in running:
        process.send_signal(signal.SIGINT)
    return bool(running)


def scratch_stack(
    folder: Path,
    stack_file: StackFile,
    *,
    root: Path,
    path: Sequence[Path] = (),
    python: str = sys.executable,
    env: Mapping[str, str] | None = None,
    progress: Printer = lambda _: None,
) -> automation.Stack:
    """Opens a copy of the stack in `folder`, apart from all tracked files and real state. Plugins are on `path`."""
    cli = pulumi_bin(progress)
    project = _generated_project(folder / "project", stack_file, root)
    variables = scratch_variables(folder, [*path, cli]) | {
        "PULUMI_PYTHON_CMD": python,
        "GOGC": "400",  # Trades memory for CPU. A real stack keeps the default, because the AWS provider is large.
        INVOCATION_VARIABLE: ProgramInvocation(root=root).model_dump_json(),
        **(env or {}),
    }
    return _open(stack_file.name, project, PulumiCli(cli / "pulumi", PULUMI_VERSION), variables, progress)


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
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def user_stack(stack_file: StackFile, *, root: Path, create: bool, progress: Printer) -> automation.Stack | None:
    """The stack that bare Pulumi sees. None if it does not exist and is not to be created."""
    # A stack's name is unique in its backend, so outside a project one folder can hold every stack's salt.
    project = root if _in_project(stack_file, root) else _generated_project(state_home() / "project", stack_file, root)
    return _in_user_backend(stack_file.name, project, create=create, progress=progress)


def stack_from_state(name: str, folder: Path, *, root: Path, progress: Printer) -> automation.Stack | None:
    """The user's stack, opened in `folder` without its stack file. It can be read and destroyed, but not updated."""
    project = _generated_project(folder, StackFile(name, None, {}), root, **_backend_setting(root))
    stack = _in_user_backend(name, project, create=False, progress=progress)
    if stack:
        try:
            settings = secrets_settings(stack.export_stack().deployment or {})
        except automation.CommandError as error:
            raise explained(error) from None
        (project / f"Pulumi.{name}.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    return stack


def explained(error: automation.CommandError) -> InputError | RunError:
    """The CLI's own message, without the Automation API's wrapping."""
    message = str(error).partition("stderr:")[2].strip().removeprefix("error: ")
    if "PULUMI_ACCESS_TOKEN" in message:
        return InputError(
            "Pulumi has no login, so there is nowhere to keep the stack's state. For a local one, run"
            " `pulumi login --local` (or export PULUMI_BACKEND_URL=file://~), and export PULUMI_CONFIG_PASSPHRASE."
        )
    if "passphrase" in message:
        return InputError(f"Pulumi: {message}\nExport the stack's passphrase as PULUMI_CONFIG_PASSPHRASE.")
    return RunError(f"Pulumi: {message or 'it ended with no message.'}")


def _reaper(leader: int, folder: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "dynorig.automation.reaper", str(leader), folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _in_project(stack_file: StackFile, root: Path) -> bool:
    """Whether bare Pulumi would read the stack file. A folder may have no Pulumi.yaml, or another project's."""
    return stack_file.path is not None and find_root(root) == root


def _in_user_backend(name: str, project: Path, *, create: bool, progress: Printer) -> automation.Stack | None:
    own = shutil.which("pulumi")
    cli = Path(own) if own else pulumi_bin(progress) / "pulumi"
    path = [os.environ.get("PATH", os.defpath), str(cli.parent), str(kubernetes_plugin_bin(progress))]
    variables = {"PATH": os.pathsep.join(path), "PULUMI_PYTHON_CMD": sys.executable}
    try:
        return _open(name, project, PulumiCli(cli, "" if own else PULUMI_VERSION), variables, progress, create=create)
    except automation.StackNotFoundError:
        return None
    except automation.CommandError as error:
        raise explained(error) from None


def _open(
    name: str,
    project: Path,
    command: PulumiCli,
    variables: Mapping[str, str],
    progress: Printer,
    *,
    create: bool = True,
) -> automation.Stack:
    workspace = automation.LocalWorkspace(work_dir=str(project), env_vars=dict(variables), pulumi_command=command)
    before = command.commands_run
    stack = (automation.Stack.create_or_select if create else automation.Stack.select)(name, workspace)
    if command.commands_run == before:
        progress(
            "This version of the Pulumi SDK bypasses dynorig's CLI runner, so Ctrl-C may leave an update running."
            " Install the version in constraints.txt."
        )
    return stack


def _backend_setting(root: Path) -> dict[str, object]:
    """Returns the project's own backend, if it names one in place of the user's login."""
    try:
        return {"backend": yaml.safe_load((root / "Pulumi.yaml").read_bytes())["backend"]}
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return {}


def _generated_project(folder: Path, stack_file: StackFile, root: Path, **backend: object) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    project = {"name": "dynorig", "runtime": "python", **backend}
    (folder / "Pulumi.yaml").write_text(yaml.safe_dump(project), encoding="utf-8")
    own_main = root / "infra" / "__main__.py"
    (folder / "__main__.py").write_bytes(
        own_main.read_bytes() if _in_project(stack_file, root) and own_main.is_file() else PROGRAM.encode()
    )
    copy = folder / f"Pulumi.{stack_file.name}.yaml"
    kept = yaml.safe_load(copy.read_text(encoding="utf-8")) if copy.exists() else {}  # Its salt.
    copy.write_text(yaml.safe_dump(kept | {"config": stack_file.config}), encoding="utf-8")
    return folder
