"""Loads a tokenizer from its `tokenizer.json` alone, so that none of its repository's code can run."""

from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from dynorig_perf.errors import InputError


def load_tokenizer(name: str) -> Callable[[str], list[int]]:
    """`name` is the file, its folder or a Hugging Face repository."""
    path = Path(name).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        tokenizer = (Tokenizer.from_file(file) if path.exists() else Tokenizer.from_pretrained(name)).compile()
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise InputError(
            f"--tokenizer: {name} gives no usable tokenizer.json ({error}). "
            "Check the path or the name, and set HF_TOKEN for a gated model."
        ) from None
    return lambda text: tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids
