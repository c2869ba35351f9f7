"""Gives a file's literal prompts a prefix that is new for each point, so that no cache holds them yet."""

import json
from pathlib import Path
from typing import Any


def write_with_prefix(staged: Path, target: Path, seed: int) -> None:
    """Copies a staged chat file. Every row gets the same prefix, so the rows share what they shared before."""
    prefix = f"[{seed % 16**6:06x}] "
    with staged.open() as rows, target.open("w") as copy:
        for row in rows:
            print(json.dumps(_with_prefix(json.loads(row), prefix)), file=copy)


def _with_prefix(row: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Some chat templates start with the first message, and others with the tools, so both get it."""
    message = row["messages"][0]
    if isinstance(content := message["content"], str):
        message["content"] = prefix + content
    else:
        message["content"] = [{"type": "text", "text": prefix}, *content]
    if tools := row.get("tools"):
        function = tools[0]["function"]
        # The name stays, because the chat's tool calls refer to it. A template may print keys in the order sent.
        start = {"name": function["name"], "description": prefix + str(function.get("description") or "")}
        tools[0] = {"type": "function", "function": start | function | start}
    return row
