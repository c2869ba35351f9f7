"""Validates merged settings, and reports pydantic's errors under the keys that users write."""

import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dynorig.config.errors import shown
from dynorig.config.facts import instances
from dynorig.config.merge import Tree, at, get, merge, nested
from dynorig.config.plan import Plan
from dynorig_components.specs.serving import STACK_SECRET
from dynorig_perf.errors import Problem

_EXAMPLES = {
    "serving.modelPath": "a folder from the PVC's root, such as models/ours, with no leading slash or ..",
    "serving.folders": "a map from a folder of the PVC, with no leading slash or .., to owner/name or existing",
    "benchmark.concurrency": "a number or a list of numbers, such as 192 or [64, 128]",
    "benchmark.workload.sha256": "the 64 hex digits that `sha256sum` prints",
    "serving.model": "a Hugging Face repository, as owner/name",
    "serving.tokenizer": "a Hugging Face repository, as owner/name",
    "cluster.zones": "zone ids such as use2-az1, not names. `aws ec2 describe-availability-zones` lists both",
    "cluster.reservationId": "an id such as cr-0123456789abcdef0",
    "cluster.admins": "ARNs of IAM roles or users, such as arn:aws:iam::123456789012:role/name",
    "cluster.version": 'a Kubernetes version in quotes, such as "1.35"',
    "cluster.permissionsBoundary": "the ARN of an IAM policy, such as arn:aws:iam::123456789012:policy/name",
    "cluster.vpc.id": "an id such as vpc-0123456789abcdef0",
    "cluster.vpc.subnets": "ids such as subnet-0123456789abcdef0",
    "cluster.amiRelease": "a release of the EKS AMI, such as 1.35.0-20260115",
    "cluster.platformVersion": "a chart version such as 1.5.1",
    "cluster.devicePluginVersion": "a chart version such as 0.20.0",
    "cluster.name": "letters, digits, dashes and underscores, starting with a letter or digit",
    "cluster.owner": "letters, digits and any of _.:/=+@-",
    "cluster.localDisk": "an absolute path on the node, such as /mnt/nvme",
    "serving.revision": "a branch, a tag or a commit",
    "serving.runtimeVersion": "a Dynamo release such as 1.5.0",
    "benchmark.accuracy.sha256": "the 64 hex digits that `sha256sum` prints",
    "benchmark.probeImageUrl": "an address that starts with http:// or https://",
    "download.endpoint": "an address that starts with http:// or https://",
}


def validate(settings: Tree, recipe: Tree, problems: list[Problem]) -> Plan | None:
    """If there are problems, returns the nearest valid plan: the recipe's values replace the rejected ones."""
    try:
        return Plan.model_validate(settings)
    except ValidationError as invalid:
        errors = invalid.errors()
    explained = {problem.key for problem in problems}
    for error in errors:
        path = _path(error)
        problem = _problem(".".join(path), error, settings)
        if error["type"] != "missing" or problem.key not in explained:
            problems.append(problem)
        settings = _reset(settings, recipe, path)
    try:
        return Plan.model_validate(settings)
    except ValidationError as invalid:
        # A map such as cluster.vpc is not valid without its required keys, so the whole map is reset.
        for parent in {tuple(path[:-1]) for path in map(_path, invalid.errors()) if len(path) > 2}:
            settings = _reset(settings, recipe, list(parent))
    try:
        return Plan.model_validate(settings)
    except ValidationError:
        return None


def problems_of(invalid: ValidationError, settings: Tree) -> list[Problem]:
    """Describes the errors of a model that holds only some sections of a plan."""
    return [_problem(".".join(_path(error)), error, settings) for error in invalid.errors()]


def unknown_instance(instance: str) -> Problem:
    return Problem(
        "hardware.instanceType",
        f"{shown(instance)} is not a known type.",
        f"{_known_instances(instance)} For another type, also set gpuProduct, gpusPerNode, "
        "gpuMemoryGi, cpus and memoryGi under hardware.",
    )


def _reset(settings: Tree, recipe: Tree, path: list[str]) -> Tree:
    """Restores the recipe's value, or removes the key if that is the rejected value."""
    return merge(settings, nested(path, at(recipe, path) if at(recipe, path) != at(settings, path) else None))


def _known_instances(instance: str) -> str:
    """Names that differ in one character are different hardware, so only case and punctuation count as a typo."""
    spellings = {re.sub(r"[\W_]", "", name): name for name in instances()}
    if meant := spellings.get(re.sub(r"[\W_]", "", instance.lower())):
        return f"Did you mean {meant}?"
    family = instance.lower().partition(".")[0]
    if sizes := [name for name in instances() if name.startswith(f"{family}.")]:
        return f"The known {family} types are {', '.join(sizes)}." if sizes[1:] else f"Did you mean {sizes[0]}?"
    return f"The known families are {', '.join(sorted({name.partition('.')[0] for name in instances()}))}."


def _path(error: ErrorDetails) -> list[str]:
    """Returns the error's key up to the first list index, without the union tag that pydantic inserts."""
    path: list[str] = []
    for index, name in enumerate(error["loc"]):
        if isinstance(name, int):
            break
        if index != 1 or path not in (["cluster"], ["serving"]):
            path.append(name)
    return path


def _problem(key: str, error: ErrorDetails, settings: Tree) -> Problem:
    kind = error["type"]
    instance = get(settings, "hardware.instanceType")
    if kind == "missing" and key.startswith("hardware.") and instance and instance not in instances():
        return unknown_instance(instance)
    if kind == "missing":
        within = error["loc"][-1] if any(isinstance(name, int) for name in error["loc"]) else None
        message = f"has an entry with no {within}." if within else "is not set, and has no default."
        return Problem(key, message, "Set it in the recipe or the stack.")
    if kind == "union_tag_not_found":
        return Problem("cluster.kind", "is not set.", "Set it to eks, existing or sandbox.")
    if kind == "extra_forbidden" and get(settings, "serving.manifest") and key.startswith("serving."):
        message = "has no effect beside serving.manifest, which is deployed as written."
        return Problem(key, message, "Remove it, and change the file.")
    if kind == "extra_forbidden" and key == "serving.manifestValues":
        return Problem(key, "is set without serving.manifest.", "Set that too, or remove this key.")
    if kind == "extra_forbidden" and key.startswith("cluster."):
        message = f"is not a setting for a cluster of kind {get(settings, 'cluster.kind')}."
        return Problem(key, message, "Remove it, or change cluster.kind.")
    if kind in ("too_short", "too_long"):
        limits, count = error["ctx"], len(error["input"])
        wanted = f"at least {limits['min_length']}" if kind == "too_short" else f"at most {limits['max_length']}"
        return Problem(key, f"has {count} {'entry' if count == 1 else 'entries'}.", f"Give {wanted}.")
    if key.startswith("serving.folders.") and kind == "string_pattern_mismatch":
        return Problem("serving.folders", f"has {shown(error['input'])}.", _wanted("serving.folders", error))
    if key.startswith("serving.secretEnv."):  # Its value may be the credential itself.
        return Problem(key, "is not the name of a Secret.", f"Write {STACK_SECRET}, or a Secret in cluster.namespace.")
    return Problem(key, f"{shown(error['input'])} is not allowed.", _wanted(key, error))


def _wanted(key: str, error: ErrorDetails) -> str:
    kind = error["type"]
    context: dict[str, Any] = error.get("ctx", {})
    if key in _EXAMPLES and kind in ("string_pattern_mismatch", "int_parsing"):
        return f"Write {_EXAMPLES[key]}."
    if kind.startswith("int_"):
        return "Write a whole number, in digits alone."
    if kind.startswith("bool_"):
        return "Write true or false."
    text = str(context.get("error") or error["msg"].replace("Input should", "It must").replace(" after validation", ""))
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
