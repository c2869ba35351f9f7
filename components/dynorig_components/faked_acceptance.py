"""Finds the settings that make an engine accept draft tokens without verifying them."""

import re
from collections.abc import Mapping

_VARIABLES = ("SGLANG_SIMULATE_ACC_LEN", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS")
_SYNTHETIC = re.compile(r"rejection[-_]sample[-_]method\W+synthetic")


def faked_acceptance(env: Mapping[str, str], options: str) -> list[str]:
    """`options` is the text of the options that the worker really gets."""
    found = [name for name in _VARIABLES if not re.fullmatch(r"|0(\.0*)?|-.*", env.get(name, ""))]
    return [*found, *(["rejection_sample_method: synthetic"] if _SYNTHETIC.search(options) else [])]
