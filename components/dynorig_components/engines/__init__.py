"""The inference engines. Each public module here defines one as `ENGINE`, and is named as in `serving.engine`."""

import importlib
import pkgutil

from dynorig_components.engines._flags import (
    WorkerOptions,
    args_settings,
    config_settings,
    other_parallel_sizes,
    read_options,
    settings_in,
)
from dynorig_components.engines._options import known_options, shown
from dynorig_components.engines._rules import SET_BY_DYNORIG, SET_NODES, form_problems, worker_problems
from dynorig_components.engines._settings import UNKNOWN, is_off, is_on, is_unknown, lookup, number
from dynorig_components.engines._table import CONFIG_DIR, DYNAMO_COMMAND, Engine, Fact, Launch
from dynorig_components.specs.download import Checkpoint
from dynorig_components.specs.serving import ServingSpec
from dynorig_perf.errors import InputError

__all__ = [
    "CONFIG_DIR",
    "DYNAMO_COMMAND",
    "ENGINES",
    "SET_BY_DYNORIG",
    "SET_NODES",
    "UNKNOWN",
    "Engine",
    "Fact",
    "Launch",
    "WorkerOptions",
    "all_engines",
    "args_settings",
    "checkpoints",
    "config_settings",
    "engine_named",
    "form_problems",
    "is_off",
    "is_on",
    "is_predicted",
    "is_unknown",
    "known_options",
    "lookup",
    "number",
    "other_parallel_sizes",
    "read_options",
    "settings_in",
    "shown",
    "worker_problems",
]

ENGINES = tuple(sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")))


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise InputError(f"serving.engine: {name!r} is not an engine. Use one of {', '.join(ENGINES)}.")
    engine: Engine = importlib.import_module(f"{__name__}.{name}").ENGINE
    return engine


def all_engines() -> list[Engine]:
    return [engine_named(name) for name in ENGINES]


def is_predicted(key: str) -> bool:
    """Whether a prediction includes the effect of a dotted `engineConfig` key, written with dashes or underscores."""
    known = (setting for engine in all_engines() for setting in engine.predicted_settings)
    return key.replace("_", "-") in {setting.replace("_", "-") for setting in known}


def checkpoints(serving: ServingSpec) -> list[Checkpoint]:
    """What must be on the volume: the model first, then draft models, then the tokenizer."""
    from dynorig_components.deployment.render import resolve_deployment  # It imports this module.

    return list(resolve_deployment(serving).checkpoints)
