"""Turns a serving spec into a container. Each public module here is an engine, named as in `serving.engine`."""

import glob
import importlib
import pkgutil
import re
from typing import cast

from dynorig_components.engines._contract import CONFIG_DIR, DYNAMO_COMMAND, Engine, Launch
from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import InputError

__all__ = ["CONFIG_DIR", "DYNAMO_COMMAND", "ENGINES", "Engine", "Launch", "checkpoints", "engine_for"]

ENGINES = tuple(sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")))

# The first file of a split GGUF model stands for all of them.
_SHARD = re.compile(r"-00001(-of-\d{5}\.gguf)$")
TOKENIZER_FILES = [
    "config.json",
    "tokenizer*",
    "tokenization*.py",
    "*tiktoken*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
]


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"serving.engine: {name!r} is not an engine. Use one of {', '.join(ENGINES)}.")
    return cast(Engine, importlib.import_module(f"{__name__}.{name}"))


def engine_for(serving: ServingSpec) -> Engine:
    return engine_named(serving.engine)


def rejects_long_answers(engine: str) -> bool:
    """False for an engine that dynorig does not know, which a manifest may name."""
    return engine in ENGINES and engine_named(engine).REJECTS_LONG_ANSWERS


def is_predicted(key: str) -> bool:
    """Whether a prediction includes the effect of a dotted `engineConfig` key, written with dashes or underscores."""
    known = (setting for name in ENGINES for setting in engine_named(name).PREDICTED_SETTINGS)
    return key.replace("_", "-") in {setting.replace("_", "-") for setting in known}


def checkpoints(serving: ServingSpec) -> list[Checkpoint]:
    """What must be on the volume: the model first, then draft models, then the tokenizer."""
    include = [_SHARD.sub(r"-*\1", glob.escape(serving.model_file))] if serving.model_file else []
    if include and serving.tokenizer == serving.model:
        include += TOKENIZER_FILES
    model = Checkpoint(repository=serving.model, revision=serving.revision, include=include)
    wanted = [] if serving.model_path else [model]
    wanted += [
        draft
        for name in engine_for(serving).draft_models(serving)
        if (draft := Checkpoint(repository=name)) not in wanted
    ]
    if serving.tokenizer and all(serving.tokenizer != checkpoint.repository for checkpoint in wanted):
        wanted.append(Checkpoint(repository=serving.tokenizer, include=TOKENIZER_FILES))
    return wanted
