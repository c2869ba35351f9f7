"""Whether the pods of a multi-node worker would form one engine.

Dynamo's operator rewrites each pod's command by patterns, and reports nothing where one fails. So the command is
rewritten here in the same way (`deploy/operator/internal/dynamo/backend_*.go`), and then read like any other.
"""

import copy
import re
from collections.abc import Iterator, Mapping

from dynorig_components.deployment.components import Component, is_token_secret
from dynorig_components.deployment.launch import ConfigMaps
from dynorig_components.deployment.workers import Worker, read_worker
from dynorig_components.engines import is_on, is_unknown, number
from dynorig_components.manifests.pods import Manifest
from dynorig_components.specs.deployment import MANIFEST_KEY as KEY
from dynorig_components.specs.deployment import WorkerGroup
from dynorig_components.specs.serving import image_name_and_tag
from dynorig_perf.errors import Problem

_LEADER, _PORT = "leader", "29500"
_EXECUTOR = "distributed-executor-backend"
_PYTHON = re.compile(r"(.*/)?python\d*(\.\d+)*")
_AS_A_LIST = "Use `command: [python3]`, with `-m dynamo.{}` and each flag and value as an item of `args`."


def injection_problems(worker: Worker, group: WorkerGroup, config_maps: ConfigMaps) -> Iterator[Problem]:
    component, engine = worker.component, worker.options.engine.name
    if component.nodes == 1 or not group.gpus or component.unknown_type:
        return
    if component.unknown_type is not None:
        message = f"{group.name} has no type, so the operator would not join its {group.nodes} pods."
        yield Problem(KEY, message, "Use the type worker.")
    elif worker.unreadable:
        message = f"cannot tell whether the {group.nodes} pods of {group.name} would form one engine."
        yield Problem(KEY, message, _AS_A_LIST.format(engine))
    elif engine == "trtllm":
        yield from _mpi(worker, group, config_maps)
    elif unsupported := list((_vllm if engine == "vllm" else _sglang)(worker, group)):
        yield from unsupported
    else:
        yield from _ranks(worker, group, config_maps)


def _vllm(worker: Worker, group: WorkerGroup) -> Iterator[Problem]:
    settings = worker.options.settings
    if (number(settings.get("data-parallel-size")) or 1) > 1 or is_on(settings.get("enable-elastic-ep")):
        yield Problem(
            KEY,
            f"{group.name} is data-parallel vLLM across nodes, whose followers never serve on LeaderWorkerSet.",
            "Span nodes with tensor or pipeline parallelism, or use one worker for each node.",
        )
    elif "ray" in (_annotated_executor(worker.component), settings.get(_EXECUTOR)):
        remedy = f"Remove `ray` from --{_EXECUTOR} and from the annotation nvidia.com/vllm-{_EXECUTOR}."
        if image_name_and_tag(group.image)[0] == "vllm-runtime":
            yield Problem(KEY, f"{group.name} asks for Ray, which Dynamo's vLLM image lacks.", remedy)
        elif _annotated_executor(worker.component) != "ray":
            message = f"{group.name} asks for Ray with a flag, but the operator starts Ray only for an annotation."
            yield Problem(KEY, message, f"Give its pods nvidia.com/vllm-{_EXECUTOR}: ray, or remove the flag.")
        elif not (_starts_with_python(worker.component.main) and _operator_sees_span(worker.component.main, group)):
            message = f"{group.name} asks for Ray, with a command before which the operator cannot start it."
            yield Problem(KEY, message, _AS_A_LIST.format("vllm"))
        else:
            yield Problem(KEY, f"{group.name} asks for Ray, which its image must have.", remedy, warning=True)


def _annotated_executor(component: Component) -> str:
    return component.annotations.get(f"nvidia.com/vllm-{_EXECUTOR}", "").lower()


def _sglang(worker: Worker, group: WorkerGroup) -> Iterator[Problem]:
    if group.model_copies > 1:
        message = f"{group.name} has dp-size {group.model_copies}, which SGLang rejects across nodes."
        yield Problem(KEY, message, "Add enable-dp-attention, or use more workers.")
    elif (sizes := worker.options.parallel_sizes) and sizes["tp-size"] * sizes["pp-size"] % group.nodes:
        message = f"{group.name} has {group.nodes} nodes, which do not divide its tp-size x pp-size."
        yield Problem(KEY, message, f"Make that product {group.gpus}, the GPUs of all its pods.")


def _ranks(worker: Worker, group: WorkerGroup, config_maps: ConfigMaps) -> Iterator[Problem]:
    """Reads the commands of the leader and of one follower, whoever wrote their flags."""
    engine = worker.options.engine.name
    for rank, pod in enumerate(("leader", "followers")):
        component = _in_group(worker.component, rank)
        written = read_worker(component, config_maps, engine).options.settings
        wanted = _rank_flags(engine, group.nodes, rank)
        sees_span = engine != "vllm" or _operator_sees_span(component.main, group)
        if sees_span:
            _inject(component.main, " ".join(f"--{name} {value}" for name, value in wanted.items()), engine)
        given = read_worker(component, config_maps, engine).options.settings
        wanted.setdefault("headless", "absent")
        wrong = [name for name, value in wanted.items() if not _agrees(name, given, value, group.pod)]
        if moved := [name for name in written if name not in wanted and written[name] != given.get(name)]:
            message = f"the operator would insert the rank flags of {group.name} in the middle of --{moved[0]}."
            yield Problem(KEY, message, _AS_A_LIST.format(engine))
        elif wrong:
            yield _wrong_rank(worker, group, pod, wrong[0], given, sees_span)
        elif not component.main.get("args"):
            message = f"{group.name} has no `args`, and the operator creates no multi-node pod without them."
            yield Problem(KEY, message, "Move its script or its flags from `command` to `args`.")
        else:
            continue
        return


def _rank_flags(engine: str, nodes: int, rank: int) -> dict[str, str]:
    flags = {"nnodes": str(nodes), "node-rank": str(rank)}
    if engine == "sglang":
        return flags | {"dist-init-addr": f"{_LEADER}:{_PORT}"}
    flags |= {"master-addr": _LEADER, "master-port": _PORT, _EXECUTOR: "mp"}
    return flags | ({"headless": ""} if rank else {})


def _agrees(name: str, given: Mapping[str, object], wanted: str, pod: Mapping[str, object]) -> bool:
    value = given.get(name)
    if name == "headless":
        return (value is True) == (wanted != "absent")
    if name == _EXECUTOR:
        return value in (None, wanted)
    if name == "master-port":  # Where the command names the executor, the followers wait for this very port.
        return _EXECUTOR not in given or str(value) == wanted
    if name == "node-rank":
        value = value or 0
    return str(value).partition(":")[0] == wanted.partition(":")[0]


def _wrong_rank(
    worker: Worker, group: WorkerGroup, pod: str, flag: str, given: Mapping[str, object], sees_span: bool
) -> Problem:
    name, engine, value = group.name, worker.options.engine.name, given.get(flag)
    if is_unknown(str(value)):
        message = f"{name} has a --{flag} that only a run could tell."
        return Problem(KEY, message, "Check that it suits each pod, or leave it to the operator.", warning=True)
    if "nnodes" in given:
        message = f"{name} writes its own rank flags, and --{flag} would be wrong for its {pod}."
        return Problem(KEY, message, "Remove them: the operator adds them.")
    alone = f"so each of its {group.nodes} pods would start alone."
    if sees_span:
        message = f"the operator would not find where to add the rank flags of {name}, {alone}"
        return Problem(KEY, message, _AS_A_LIST.format(engine))
    return Problem(
        KEY,
        f"the operator would read no parallel size above one pod's {group.gpus_per_pod} GPUs for {name}, {alone}",
        "Write --tensor-parallel-size and --pipeline-parallel-size in `args` in full, each followed by a separate "
        f"number, with a product of {group.gpus}.",
    )


def _in_group(component: Component, rank: int) -> Component:
    """A copy with the variables that LeaderWorkerSet gives the pod of this rank."""
    pod = copy.deepcopy(component)
    variables = {"LWS_LEADER_ADDRESS": _LEADER, "LWS_GROUP_SIZE": component.nodes, "LWS_WORKER_INDEX": rank}
    pod.main.setdefault("env", []).extend({"name": name, "value": str(value)} for name, value in variables.items())
    return pod


def _starts_with_python(main: Manifest) -> bool:
    return bool(_PYTHON.fullmatch(next(iter(main.get("command", [])), "")))


def _operator_sees_span(main: Manifest, group: WorkerGroup) -> bool:
    """Whether the operator finds that vLLM needs several pods. It reads only long flags with separate numbers."""
    words, gpus = " ".join(main.get("args", [])), 1
    for kind in ("tensor", "pipeline"):
        size = re.search(rf"(?<!\S)--{kind}-parallel-size\s+([0-9]{{1,18}})(?!\S)", words)
        gpus *= int(size[1]) if size else 1
    return gpus > group.gpus_per_pod


def _inject(main: Manifest, flags: str, engine: str) -> None:
    """Adds flags as the operator does: in a script, after the last word with the engine's name before `|&;`."""
    args = main.setdefault("args", [])
    if _starts_with_python(main):
        args += flags.split()
        return
    for index, arg in enumerate(args):
        args[index] = "".join(_with_flags(part, flags, engine) for part in re.split(r"([|&;])", arg))
        if args[index] != arg:
            return


def _with_flags(text: str, flags: str, engine: str) -> str:
    python, last = re.search(r"python[0-9.]*\s", text), text.rfind(engine)
    if not python or last < python.end():
        return text
    end = last + len(text[last:].split(maxsplit=1)[0])
    return f"{text[:end]} {flags}{text[end:]}"


def _mpi(worker: Worker, group: WorkerGroup, config_maps: ConfigMaps) -> Iterator[Problem]:
    """Checks the command as the leader runs it for each GPU: `mpirun ... bash -c 'trtllm-llmapi-launch COMMAND'`."""
    component = copy.deepcopy(worker.component)
    main = component.main
    script = main.get("args") or main.get("command", [])
    text = " ".join(map(_quoted, component.words) if _starts_with_python(main) else script)
    main |= {"command": ["/bin/sh", "-c"], "args": [f"bash -c '{text}'"]}
    launched = read_worker(component, config_maps, "trtllm")
    if not re.match(r"[ \t]*(env\s|(\S*/)?python)", text) or launched.unreadable:
        message = f"the operator would pass the command of {group.name} to a launcher, which takes one program."
        yield Problem(KEY, message, _AS_A_LIST.format("trtllm") + " Set variables in `env`.")
    elif list(launched.options.arguments) != list(worker.options.arguments):
        message = f"the operator would put the command of {group.name} in quotes, which changes its arguments."
        yield Problem(KEY, message, _AS_A_LIST.format("trtllm") + " Use no `$(NAME)` in them.")
    elif (used := worker.options.gpus_in_use(group.gpus)) < group.gpus:
        message = f"{group.name} would start {group.gpus} MPI ranks, one for each GPU, but its options use {used}."
        yield Problem(KEY, message, "Raise its parallel sizes, or use fewer nodes.")
    maps = [each for each in main.get("envFrom", []) if "configMapRef" in each]
    if maps or not all(map(is_token_secret, component.env_secrets)):
        message = f"{group.name} has envFrom, whose variables mpirun does not pass to the other nodes."
        yield Problem(KEY, message, "List those that the engine needs in `env`.", warning=True)


def _quoted(word: str) -> str:
    """The operator's quoting, which leaves some of the shell's own characters bare."""
    if not re.search(r"""[ \t\n'"\\{}\[\]$`!]""", word):
        return word
    return '"' + re.sub(r'([\\"$`])', r"\\\1", word).replace("'", "'\"'\"'") + '"'
