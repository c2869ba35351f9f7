from types import SimpleNamespace

from dynorig.checks.rules.manifest import container_problems
from dynorig.checks.rules.serving import deployment_problems
from dynorig_components.deployment.components import components_of
from dynorig_components.deployment.render import resolve_deployment
from dynorig_components.specs.serving import ServingSpec

_BASES = {
    "trtllm": {"image": "example.com/engine:1.5.0"},
    "vllm": {"image": "example.com/engine:1.5.0", "dynamo": False},
    "llamacpp": {"image": "example.com/engine:b1", "dynamo": False, "model_file": "m.gguf", "tokenizer": "acme/words"},
}


def serving(engine, config=None, **changes):
    base = {"name": "demo", "model": "acme/model", "engine": engine, "context_length": 4096}
    return ServingSpec(**base | _BASES.get(engine, _BASES["vllm"]) | {"engine_config": config or {}} | changes)


def group(spec):
    return resolve_deployment(spec).groups[-1]


def launch(spec):
    """The engine's container as it is rendered, and its files."""
    deployment = resolve_deployment(spec)
    main = deployment.groups[-1].pod["containers"][0]
    return SimpleNamespace(
        command=main["command"],
        args=main["args"],
        working_dir=main.get("workingDir"),
        env={each["name"]: each["value"] for each in main["env"] if each["name"] not in ("HF_HOME", "POD_UID")},
        files={name: text for data in deployment.config_maps.values() for name, text in data.items()},
        port=main["readinessProbe"]["httpGet"]["port"],
    )


def problems(spec, gpu_product=None):
    deployment = resolve_deployment(spec)
    return [*container_problems(components_of(deployment.manifest)[-1]), *deployment_problems(deployment, gpu_product)]


def flags(args):
    """From each long flag to its value, or to True. A flag given twice is a fault."""
    names = [(index, arg) for index, arg in enumerate(args) if arg.startswith("--")]
    assert len({name for _, name in names}) == len(names)
    following = [*args[1:], "--"]
    return {name: True if following[index].startswith("--") else following[index] for index, name in names}
