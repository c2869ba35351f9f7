"""The files of the mock hub's repositories: generated for any id, or real."""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

CHAT_TEMPLATE = (
    "{% for message in messages %}<bos>{{ message['role'] }}\n{{ message['content'] }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant\n{% endif %}"
)
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
WEIGHT_BYTES = 1 << 20


@dataclass(frozen=True)
class File:
    content: bytes
    in_lfs: bool

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def blob(self) -> bytes:
        """What Git holds: the file, or the pointer to it."""
        if not self.in_lfs:
            return self.content
        return (
            f"version https://git-lfs.github.com/spec/v1\noid sha256:{self.sha256}\nsize {len(self.content)}\n".encode()
        )

    @cached_property
    def oid(self) -> str:
        return hashlib.sha1(b"blob %d\0%b" % (len(self.blob), self.blob)).hexdigest()


@dataclass(frozen=True)
class Repository:
    files: Mapping[str, File]

    @cached_property
    def commit(self) -> str:
        return hashlib.sha1("".join(name + file.oid for name, file in self.files.items()).encode()).hexdigest()


def tokenizer_files(tokenizer: Path) -> dict[str, bytes]:
    """Returns the fewest files that let Dynamo serve a chat model and AIPerf make prompts."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": 1 << 21,  # As long as any real model's.
        "vocab_size": 4096,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHAT_TEMPLATE,
        **{f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos")},
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": (tokenizer / "tokenizer.json").read_bytes(),
        "tokenizer_config.json": json.dumps(tokenizer_config).encode(),
    }


class Repositories:
    def __init__(self, tokenizer: Path, gguf_files: Sequence[str], real: Mapping[str, Mapping[str, str]]) -> None:
        self._tokenizer = tokenizer_files(tokenizer)
        self._gguf_files = [*gguf_files, "model-Q4_K_M.gguf", "model-Q8_0.gguf"]
        self._real = real
        self._made: dict[str, Repository] = {}

    def __getitem__(self, name: str) -> Repository:
        if name not in self._made:
            if name in self._real:
                contents = {file: Path(path).read_bytes() for file, path in self._real[name].items()}
            else:
                weights = self._gguf_files if "gguf" in name.lower() else SHARDS
                noise = {file: random.Random(f"{name}/{file}").randbytes(WEIGHT_BYTES) for file in weights}
                contents = self._tokenizer | noise
            self._made[name] = Repository(
                {file: File(data, file.endswith((".gguf", ".safetensors"))) for file, data in sorted(contents.items())}
            )
        return self._made[name]
