from dynorig_components.specs.serving import ServingSpec

_BASES = {
    "trtllm": {"image": "example.com/engine:1.5.0"},
    "vllm": {"image": "example.com/engine:1.5.0", "dynamo": False},
    "llamacpp": {"image": "example.com/engine:b1", "dynamo": False, "model_file": "m.gguf", "tokenizer": "acme/words"},
}


def serving(engine, config=None, **changes):
    base = {"name": "demo", "model": "acme/model", "engine": engine, "context_length": 4096}
    return ServingSpec(**base | _BASES.get(engine, _BASES["vllm"]) | {"engine_config": config or {}} | changes)


def flags(args):
    """From each long flag to its value, or to True. A flag given twice is a fault."""
    names = [(index, arg) for index, arg in enumerate(args) if arg.startswith("--")]
    assert len({name for _, name in names}) == len(names)
    following = [*args[1:], "--"]
    return {name: True if following[index].startswith("--") else following[index] for index, name in names}
