"""Starts the node in namespaces of its own."""

import json
import os
import re
import select
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from dynorig.sandbox.handle import PID_FILE, PROCESS_NAME, Sandbox, as_namespace_root, attach, discard
from dynorig.sandbox.hub.repositories import Repositories
from dynorig.sandbox.real_models import gguf_files, real_models_for, real_repositories
from dynorig.sandbox.settings import NodeSettings
from dynorig.sandbox.support import INSTEAD, program, require_support, search_path
from dynorig.sandbox.toolbox import llama_cpp, toolbox
from dynorig.tools.installers import pulumi_bin
from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin
from dynorig_components.specs.deployment import ModelDeployment
from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer

START_SECONDS = 240


def install(progress: Printer) -> None:
    """Installs everything that a run on the sandbox needs, except real models."""
    pulumi_bin(progress)
    toolbox(progress)
    kubernetes_plugin_bin(progress)


def start(
    folder: Path,
    *,
    hardware: HardwareSpec,
    progress: Printer,
    detach: bool = False,
    real_models: Sequence[Checkpoint] = (),
    deployment: ModelDeployment | None = None,
    node_program: Sequence[str] = ("-m", "dynorig.sandbox.node"),
) -> Sandbox:
    """Starts a cluster with one node as large as the pool. Unless it is detached, it ends when this process does.

    With `deployment`, the hub and new volumes also have its GGUF file and its model folders.
    `node_program` is the Python program that runs inside the namespaces.
    """
    require_support()
    tools = {name: str(path) for name, path in asdict(toolbox(progress)).items()}
    repositories = real_repositories(real_models, progress)
    if real_models:
        tools["llama_cpp"] = str(llama_cpp(progress))
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    if attach(folder):
        raise RunError(f"A sandbox is already running in {folder}. Wait for it to end, or stop it.")
    with socket.create_server(("127.0.0.1", 0)) as api:
        for name in ("logs", "volumes"):
            discard(folder / name)
            (folder / name).mkdir()
        settings = NodeSettings(
            folder=str(folder),
            api_socket=api.fileno(),
            nodes=hardware.nodes,
            gpus=hardware.nodes * hardware.gpus_per_node,
            cpus=hardware.nodes * hardware.cpus,
            memory_gi=hardware.nodes * hardware.memory_gi,
            gpu_product=hardware.gpu_product,
            gguf_files=_gguf_files(deployment),
            model_folders=_model_folders(deployment) if deployment else {},
            tools=tools,
            real_repositories=repositories,
        )
        process = _spawn(folder, Path(tools["node"]), node_program, api)
        (folder / PID_FILE).write_text(str(process.pid))
    sandbox = Sandbox(folder, process)
    try:
        _boot(process, settings, detach=detach)
    except BaseException:
        sandbox.halt()
        raise
    return sandbox


def hub_commit(repository: str, deployment: ModelDeployment, progress: Printer) -> str:
    """The commit that the mock hub of this deployment's sandbox has for any branch of the repository."""
    real = real_repositories(real_models_for(deployment), progress)
    return Repositories(toolbox(progress).tokenizer, _gguf_files(deployment), real)[repository].commit


def _gguf_files(deployment: ModelDeployment | None) -> list[str]:
    return [*gguf_files(), *filter(None, deployment.weights.values() if deployment else ())]


def _model_folders(deployment: ModelDeployment) -> dict[str, list[str]]:
    """Start scripts also look for parser plugins beside the weights, so each Python file that they name is there."""
    plugins = re.findall(r"/([\w-]+\.py)\b", json.dumps([dict(group.pod) for group in deployment.groups]))
    return {folder: sorted(set(plugins)) for folder in deployment.model_folders}


def _spawn(folder: Path, node: Path, node_program: Sequence[str], api: socket.socket) -> subprocess.Popen[str]:
    """When the first process of a pid namespace exits, the kernel ends every daemon, pod and mount in it."""
    isolated = [str(node / "bin/unshare"), "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    supervisor = [program("catatonit"), "--", sys.executable, "-P", *node_program]
    # Only inside the user namespace can the pods' files be removed.
    tidy = ["/bin/sh", "-c", 'trap : TERM; "$@"; rm -rf volumes kubeconfig', PROCESS_NAME]
    # Tokens and proxies stay outside.
    environment = {"PATH": search_path()} | {
        name: os.environ[name] for name in ("HOME", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ
    }
    with (folder / "logs/node.log").open("w") as log:
        return subprocess.Popen(
            [*as_namespace_root(node), *tidy, *isolated, *supervisor],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            pass_fds=[api.fileno()],
            umask=0o022,
            # Ctrl-C must not reach the cluster while its stack is still to be torn down.
            start_new_session=True,
        )


def _boot(process: subprocess.Popen[str], settings: NodeSettings, *, detach: bool) -> None:
    """The node ends when its standard input does, unless it has first read `detach` there."""
    assert process.stdin
    assert process.stdout
    with suppress(BrokenPipeError):
        print(json.dumps(asdict(settings)), file=process.stdin, flush=True)
    with process.stdout:
        answered = select.select([process.stdout], [], [], START_SECONDS)[0]
        ready = answered and process.stdout.readline() == "ready\n"
    if not ready:
        logs = Path(settings.folder, "logs")
        log_tail = "\n".join((logs / "node.log").read_text(errors="replace").splitlines()[-15:])
        if log_tail.startswith(("unshare:", "newuidmap:", "newgidmap:")):
            raise RunError(
                f"This machine does not allow the namespaces that the sandbox needs ({log_tail}). "
                f"A container must be privileged to make them. {INSTEAD}"
            )
        problem = "did not start" if answered else f"was not ready after {START_SECONDS} s"
        raise RunError(f"The sandbox {problem}. Its logs are in {logs}.\n{log_tail}".strip())
    if detach:
        with process.stdin:
            print("detach", file=process.stdin)
