"""Expands `tune.vary` or `--vary` into variants of a stack's plan."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import JsonValue

from dynorig.checks.findings import check
from dynorig.config.errors import ConfigError, config_error, shown
from dynorig.config.layers import LayerReader
from dynorig.config.load import StackSettings, load_settings
from dynorig.config.merge import get
from dynorig.config.plan import Plan
from dynorig.config.yaml_text import parse_yaml
from dynorig_perf.comparable import Work, planned_work, why_not_comparable
from dynorig_perf.errors import InputError
from dynorig_perf.secrets import redact_tree

LIMIT_VARIANTS = 256
_SECTIONS = ("serving", "benchmark")
_FIXED = ("serving.name", "benchmark.name", "benchmark.enabled")
_JUDGING = ("benchmark.slo", "benchmark.goodput", "benchmark.maxFailedPercent")

Overrides = dict[str, Any]
"""Settings by dotted key."""


@dataclass(frozen=True)
class Variant:
    overrides: Overrides
    """Every varied key with its value here, even where that is the baseline's value."""
    plan: Plan
    changed: tuple[str, ...] = ()
    """The keys of `overrides` whose value differs from the baseline's. Empty if this is the baseline."""

    @property
    def label(self) -> str:
        return describe({key: self.overrides[key] for key in self.changed})


@dataclass(frozen=True)
class Dropped:
    overrides: Overrides
    reason: str


@dataclass(frozen=True)
class Space:
    baseline: Variant
    """The stack as it is, with no overrides."""
    variants: list[Variant]
    """The distinct combinations that pass `check`. One of them may equal the baseline."""
    dropped: list[Dropped]
    settings: StackSettings

    @property
    def challengers(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.changed]

    @property
    def keys(self) -> list[str]:
        """The keys in which some variant differs from the baseline."""
        return list(dict.fromkeys(key for variant in self.variants for key in variant.changed))


def expand(stack: str, *, sets: Sequence[str] = (), sandbox: bool = False, vary: Sequence[str] = ()) -> Space:
    """Returns every combination of the stack's `tune.vary` or, in its place, of the `KEY=LIST` texts in `vary`."""
    settings = load_settings(stack, sets=sets, sandbox=sandbox)
    base = settings.plan()
    source = "--vary" if vary else "tune.vary"
    axes = list(_axes(_parse_vary(vary) if vary else base.tune.vary, source))
    _reject_shared_keys(axes, source)
    if (size := math.prod(map(len, axes))) > LIMIT_VARIANTS:
        message = f"makes {size:,} variants, and the limit is {LIMIT_VARIANTS}."
        raise config_error(source, message, "Give fewer values, or group the keys that change together.")
    check(base).refuse()
    choices = itertools.product(*axes) if axes else ()
    space = _space(settings, [{key: value for part in choice for key, value in part.items()} for choice in choices])
    return _unless_all_dropped(space, source)


def with_same_work(space: Space) -> Space:
    """Drops the variants that could not win, because their workload is not the baseline's."""
    ours, variants, dropped = _work(space.baseline.plan), [], list(space.dropped)
    for variant in space.variants:
        if reason := why_not_comparable(_work(variant.plan), ours):
            dropped.append(Dropped(variant.overrides, f"It would do other work than the baseline: {reason}."))
        else:
            variants.append(variant)
    return _unless_all_dropped(replace(space, variants=variants, dropped=dropped), "tune.vary")


def including(space: Space, earlier: Sequence[Overrides]) -> Space:
    """Adds variants as `tune.json` stores them. Each replaces one with the same settings, so that its trials count."""
    known = [redact_tree(variant.overrides) for variant in space.variants]
    added = _space(space.settings, [overrides for overrides in earlier if overrides not in known]).challengers
    taken = [_settings(variant.plan) for variant in added]
    return replace(space, variants=[*added, *(each for each in space.variants if _settings(each.plan) not in taken)])


def as_sets(overrides: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()]


def describe(overrides: Mapping[str, Any]) -> str:
    """A short name, with each key's last part unless two keys share it."""
    overrides = redact_tree(dict(overrides))  # In the text, a flag and its value are no longer seen as a pair.
    names = [key.rpartition(".")[2] for key in overrides]
    names = names if len(set(names)) == len(names) else list(overrides)
    values = [value if isinstance(value, str) else json.dumps(value) for value in overrides.values()]
    return ", ".join(f"{name}={value}" for name, value in zip(names, values, strict=True)) or "baseline"


def _work(plan: Plan) -> Work:
    """As if the time cap were reached, as it changes nothing otherwise."""
    workload = plan.benchmark.workload
    return planned_work(workload).model_copy(update={"capped": True, "time_cap_seconds": workload.time_cap_seconds})


def _unless_all_dropped(space: Space, source: str) -> Space:
    if space.dropped and not space.challengers:
        reasons = list(dict.fromkeys(each.reason for each in space.dropped))[:5]
        raise InputError("\n".join([f"{source}: no variant other than the baseline can run.", *reasons]))
    return space


def _space(settings: StackSettings, choices: Sequence[Overrides]) -> Space:
    base = settings.plan()
    before = _settings(base)
    variants: dict[str, Variant] = {}
    dropped = []
    for overrides in choices:
        try:
            plan = settings.plan(*as_sets(overrides))
            check(plan).refuse()
            _reject_other_faking(plan, base)
            if plan.cluster.kind == "eks" and plan.needs_efa != base.needs_efa:
                raise InputError(
                    "It needs other nodes than the baseline, as only one of the two uses EFA. "
                    "Set one serving.transport for all variants, or compare two runs."
                )
            if plan.serving.name != base.serving.name:
                raise InputError("It renames the deployment, which all variants share. Keep its name the same.")
        except InputError as error:
            problems = error.problems if isinstance(error, ConfigError) else [error]
            dropped.append(Dropped(overrides, " ".join(map(str, problems))))
            continue
        after = _settings(plan)
        changed = tuple(key for key in overrides if get(after, key) != get(before, key))
        variants.setdefault(json.dumps(after, sort_keys=True), Variant(overrides, plan, changed))
    return Space(Variant({}, base), list(variants.values()), dropped, settings)


def _parse_vary(texts: Sequence[str]) -> dict[str, Any]:
    vary: dict[str, Any] = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.partition("="))
        if not key or not values:
            remedy = "Write KEY=LIST, such as 'serving.kvEvents=[false,true]'."
            raise config_error("--vary", f"{shown(key)} has no values.", remedy)
        if key in vary:
            raise config_error("--vary", f"{shown(key)} is given twice.", "Put all its values in one list.")
        vary[key] = parse_yaml(values if values.startswith("[") else f"[{values}]", f"--vary {key}")
    reader = LayerReader()
    typed = reader.read(vary, {key: [JsonValue] for key in vary})
    if reader.problems:
        raise ConfigError(reader.problems)
    return typed


def _axes(vary: Mapping[str, Any], source: str, parent: str = "") -> Iterator[list[Overrides]]:
    """For each key or group, the overrides among which it chooses."""
    for name, values in vary.items():
        key = parent + name
        is_setting = key.partition(".")[0] in _SECTIONS
        if is_setting and isinstance(values, dict):
            yield from _axes(values, source, f"{key}.")
        elif not isinstance(values, list) or not values:
            raise config_error(source, f"{shown(key)} has no list of values.", "Write one, such as [16, 32].")
        elif is_setting:
            yield [_checked({key: value}, source) for value in values]
        elif all(isinstance(value, dict) for value in values):
            yield [_checked(dict(_flattened(value)), source) for value in values]
        else:
            _checked({key: values}, source)


def _flattened(group: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if name in _SECTIONS and isinstance(value, dict):
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
        else:
            yield name, value


def _checked(overrides: Overrides, source: str) -> Overrides:
    for key in overrides:
        if not key.startswith(tuple(f"{section}." for section in _SECTIONS)) or key in _FIXED:
            message = f"{shown(key)} cannot be varied, because all variants share one cluster, pool and deployment."
            remedy = "Name a `serving.` or `benchmark.` key. A group needs a list of maps: [{serving.workers: 4}, ...]."
            raise config_error(source, message, remedy)
        if key.startswith(_JUDGING):
            message = f"{shown(key)} cannot be varied, because a variant would then win on easier terms."
            raise config_error(source, message, "Set it once, with --set or in the recipe.")
    return overrides


def _reject_shared_keys(axes: Sequence[Sequence[Overrides]], source: str) -> None:
    keys = [key for axis in axes for key in {key for choice in axis for key in choice}]
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise config_error(source, f"{shown(twice)} is varied in two places.", "Keep it in one.")


def _reject_other_faking(plan: Plan, baseline: Plan) -> None:
    """A baseline that fakes draft acceptance may be tuned, as long as its variants fake exactly the same."""
    if (faked := plan.deployment.faked_acceptance) and _faking(plan) != _faking(baseline):
        raise InputError(
            f"It fakes draft acceptance with {' and '.join(faked)}, and not as the baseline does, so its speed would"
            " not be real. Remove it from the variants."
        )


def _faking(plan: Plan) -> set[str]:
    """What decides how many draft tokens pass unverified: the variables' values, and the speculation settings."""
    deployment = plan.deployment
    text, found = json.dumps([deployment.manifest, deployment.config_maps], default=str), set()
    for name in deployment.faked_acceptance:
        found |= {name, *re.findall(rf"{re.escape(name)}\W+(?:value\W+)?[\d.]+", text)}
    for group in deployment.groups if found else ():
        found |= {f"{key}={value}" for key, value in group.options.settings.items() if key.startswith("spec")}
    return found


def _settings(plan: Plan) -> dict[str, Any]:
    """Naming the transport that a plan has anyway makes no new variant."""
    settings = plan.model_dump(mode="json", include=set(_SECTIONS))
    settings["serving"]["transport"] = plan.transport
    return settings
