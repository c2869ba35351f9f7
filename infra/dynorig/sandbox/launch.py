"""Starts the node in namespaces of its own."""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from dynorig.sandbox import bundled
from dynorig.sandbox.handle import LOCK, Sandbox, as_namespace_root, discard
from dynorig.sandbox.orders import Orders
from dynorig.sandbox.real_models import real_repositories
from dynorig.sandbox.support import INSTEAD, program, require_support, search_path
from dynorig.sandbox.toolbox import llama_cpp, toolbox
from dynorig.tools import Progress, kubernetes_plugin_bin, pulumi_bin
from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.hardware import HardwareSpec
from dynorig_perf.errors import RunError

START_SECONDS = 240


def install(progress: Progress) -> None:
    """Installs all that a run on the sandbox needs, but for real models."""
    pulumi_bin(progress)
    toolbox(progress)
    kubernetes_plugin_bin(progress)


def start(
    folder: Path,
    *,
    hardware: HardwareSpec,
    progress: Progress,
    detach: bool = False,
    real_models: Sequence[Checkpoint] = (),
) -> Sandbox:
    """A ready cluster with one node as large as the pool. Unless detached, it ends when this process does."""
    require_support()
    tools = {name: str(path) for name, path in asdict(toolbox(progress)).items()}
    repositories = real_repositories(real_models, progress)
    if real_models:
        tools["llama_cpp"] = str(llama_cpp(progress))
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    with (folder / LOCK).open("a") as lock, socket.create_server(("127.0.0.1", 0)) as api:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"A sandbox is already running in {folder}. Wait for it to end, or stop it.") from None
        for name in ("logs", "volumes"):
            discard(folder / name)
            (folder / name).mkdir()
        orders = Orders(
            folder=str(folder),
            api_socket=api.fileno(),
            gpus=hardware.nodes * hardware.gpus_per_node,
            cpus=hardware.nodes * hardware.cpus,
            memory_gi=hardware.nodes * hardware.memory_gi,
            gpu_product=hardware.gpu_product,
            images=bundled.images(),
            gguf_files=bundled.gguf_files(),
            tools=tools,
            real_repositories=repositories,
        )
        process = _spawn(folder, Path(tools["node"]), inherited=[lock.fileno(), api.fileno()])
        lock.truncate(0)
        lock.write(str(process.pid))
    sandbox = Sandbox(folder, process)
    try:
        _boot(process, orders, detach=detach)
    except BaseException:
        sandbox.halt()
        raise
    return sandbox


def _spawn(folder: Path, node: Path, *, inherited: list[int]) -> subprocess.Popen[str]:
    """The end of a pid namespace's first process is the end of every daemon, pod and mount in it."""
    isolated = [str(node / "bin/unshare"), "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    supervisor = [program("catatonit"), "--", sys.executable, "-P", "-m", "dynorig.sandbox.node"]
    # Only inside the user namespace can the pods' files be removed.
    tidy = ["/bin/sh", "-c", '"$@"; rm -rf volumes kubeconfig control.sock', "dynorig-sandbox"]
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
            pass_fds=inherited,
            umask=0o022,
            # Ctrl-C must not reach the cluster while its stack is still to be torn down.
            start_new_session=True,
        )


def _boot(process: subprocess.Popen[str], orders: Orders, *, detach: bool) -> None:
    """The node ends when its standard input does, unless it has first read `detach` there."""
    assert process.stdin
    assert process.stdout
    with suppress(BrokenPipeError):
        print(json.dumps(asdict(orders)), file=process.stdin, flush=True)
    with process.stdout:
        answered = select.select([process.stdout], [], [], START_SECONDS)[0]
        ready = answered and process.stdout.readline() == "ready\n"
    if not ready:
        logs = Path(orders.folder, "logs")
        said = "\n".join((logs / "node.log").read_text(errors="replace").splitlines()[-15:])
        if said.startswith(("unshare:", "newuidmap:", "newgidmap:")):
            raise RunError(
                f"This machine refuses the namespaces that the sandbox needs ({said}). "
                f"A container must be privileged to make them. {INSTEAD}"
            )
        problem = "did not start" if answered else f"was not ready after {START_SECONDS} s"
        raise RunError(f"The sandbox {problem}. Its logs are in {logs}.\n{said}".strip())
    if detach:
        with process.stdin:
            print("detach", file=process.stdin)
