"""Chat files, in ShareGPT's form (`conversations`, `from`, `value`) or OpenAI's (`messages`, `role`, `content`).

A row may also be a single request: a line of a batch file, or a plain `prompt` or `text`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads.rows import RowError, WorkloadRequest, unknown_keys
from dynorig_perf.workloads.trace import token_count

DEFAULT_OUTPUT_TOKENS = 256
_CHARACTERS_PER_TOKEN = 4
"""The model's tokenizer is not available offline, so prompt lengths are estimates."""

OUTPUT_KEYS = ("output_length", "max_completion_tokens", "max_output_tokens", "max_tokens")

_KEYS = ("id", "conversations", "messages", "system", "tools")
_BATCH_KEYS = ("custom_id", "method", "url", "body", "request", "model")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "observation"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
}
_INSTRUCTIONS = ("system", "developer")
_MOST_TURNS = 500
"""Each turn is sent with all the earlier ones, so a chat's cost grows with the square of its length."""

Message = dict[str, Any]


class ChatReader:
    def __init__(self, spec: WorkloadSpec) -> None:
        self._all_turns = spec.turns == "all"
        self._output_tokens = spec.output_tokens or DEFAULT_OUTPUT_TOKENS
        self._rows_set_output = spec.output_tokens is None
        self._conversations = 0
        self._known_prefixes: set[int] = set()

    def __call__(self, row: dict[str, Any]) -> Iterator[WorkloadRequest]:
        """Yields nothing for a conversation that has no usable prompt; the public file holds some."""
        if "input_length" in row:
            raise RowError("this is a row of a trace. Set benchmark.workload.kind to trace.")
        is_single, output_tokens = not row.keys() & {"conversations", "messages"}, self._output_tokens
        if is_single:
            row = _as_chat(row)
            if self._rows_set_output and (key := next((key for key in OUTPUT_KEYS if row.get(key)), None)):
                output_tokens = token_count(row, key)
                del row[key]
        turns = row.get("conversations", row.get("messages"))
        turns = [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        changes = unknown_keys(row, _KEYS)
        messages = [_message(turn) for turn in (turns if self._all_turns or is_single else _first_turn(turns, changes))]
        if row.get("system"):
            messages.insert(0, _message({"role": "system", "content": row["system"]}))
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None or _is_blank(messages[first]["content"]):
            return
        if any(message["role"] not in _INSTRUCTIONS for message in messages[:first]):
            # The public file splits long chats. Many chat templates reject one that starts with an answer.
            changes.append("Answers that come before the first user turn are dropped from {}.")
            messages[:first] = [message for message in messages[:first] if message["role"] in _INSTRUCTIONS]
        for message in messages:
            is_call = message["role"] == "assistant" and "tool_calls" in message
            if not isinstance(message["content"], str | list) and not is_call:
                raise RowError(f"a message from {message['role']} has no text. Give it `content`, or remove it.")
        if any(_has_untagged_media(message["content"]) for message in messages):
            changes.append(
                "Linked images, audio or video cannot be tagged in {}, so a later point may find them in the server's "
                "cache. Give images as `data:` URLs."
            )
        if _is_sendable([messages, tools := _tools(row.get("tools"))]):
            yield from self._requests(messages, tools, changes, output_tokens, is_single)

    def _requests(
        self, messages: list[Message], tools: list[Message], changes: list[str], output_tokens: int, is_single: bool
    ) -> Iterator[WorkloadRequest]:
        """One request for each place where the assistant speaks next. The history holds the file's own answers."""
        self._conversations += 1
        common: dict[str, Any] = {"session_id": f"s{self._conversations}"} if self._all_turns else {}
        common |= {"output_length": output_tokens} | ({"tools": tools} if tools else {})
        tokens, turns = _tokens(json.dumps(tools)) if tools else 0, 0
        prompt_hash = hash(repr(tools))
        shared = tokens if self._is_known(prompt_hash) else 0
        for end, message in enumerate(messages, 1):
            tokens += _tokens(_text(message["content"]))
            prompt_hash = hash((prompt_hash, repr(message)))
            shared = tokens if self._is_known(prompt_hash) else shared
            is_answered = end == len(messages) or (messages[end]["role"] == "assistant" and not is_single)
            if message["role"] in ("user", "tool") and is_answered:
                if (turns := turns + 1) > _MOST_TURNS:
                    raise RowError(f"this chat has more than {_MOST_TURNS} turns. Split it, or shorten it.")
                clean, opens = {**common, "messages": messages[:end]}, turns == 1
                yield WorkloadRequest(
                    clean, tokens, output_tokens, opens, changes if opens else (), prompt_hash, shared
                )
                shared = tokens

    def _is_known(self, prefix_hash: int) -> bool:
        known = prefix_hash in self._known_prefixes
        self._known_prefixes.add(prefix_hash)
        return known


def request_body(row: dict[str, Any]) -> dict[str, Any] | None:
    """The request that a batch file or a log holds under `request`, `body` or both, as an object or as JSON text."""
    found: dict[str, Any] | None = None
    for key in ("request", "body"):
        found = nested_object(found or row, key) or found
    return found


def nested_object(row: dict[str, Any], key: str) -> dict[str, Any]:
    """The object under `key`, which may be written as JSON text. Empty if there is none."""
    value = row.get(key)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RowError(f"`{key}` is not valid JSON. If it was cut short, log it whole.") from None
    return value if isinstance(value, dict) else {}


def first_chat(staged: Path) -> list[Message]:
    """The text of a staged file's first request. It has no point's prefix, so sending it warms no point's cache."""
    with staged.open() as rows:
        messages = json.loads(next(rows))["messages"]
    return [message | {"content": _text(message["content"])} for message in messages]


def write_with_prefix(staged: Path, target: Path, seed: int) -> None:
    """Copies a staged chat file. Every row gets the same prefix, so the rows share what they shared before."""
    prefix = f"[{seed % 16**6:06x}] "
    with staged.open() as rows, target.open("w") as copy:
        for row in rows:
            print(json.dumps(_with_prefix(json.loads(row), prefix)), file=copy)


def _as_chat(row: dict[str, Any]) -> dict[str, Any]:
    chat = {key: value for key, value in (row | (request_body(row) or {})).items() if key not in _BATCH_KEYS}
    if "messages" not in chat and (key := next((key for key in ("prompt", "text") if chat.get(key)), None)):
        if not isinstance(chat[key], str):
            raise RowError(f"`{key}` is not a text. Give each row one prompt, or use `messages`.")
        chat["messages"] = [{"role": "user", "content": chat.pop(key)}]
    return chat


def _first_turn(turns: list[Message], changes: list[str]) -> list[Message]:
    """The first user turn, after the system prompts that precede it."""
    prompts = [at for at, turn in enumerate(turns) if _speaker(turn) in ("human", "user")]
    if not prompts:
        return []
    if len(prompts) > 1:
        changes.append("Later user turns are dropped from {}. Set benchmark.workload.turns to all to send them.")
    earlier = turns[: prompts[0]]
    return [*(turn for turn in earlier if _speaker(turn) in _INSTRUCTIONS and _content(turn)), turns[prompts[0]]]


def _speaker(turn: Message) -> str:
    return str(turn.get("from", turn.get("role"))).strip().lower()


def _content(turn: Message) -> object:
    content = turn.get("value", turn.get("content"))
    if isinstance(content, list):
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return content


def _message(turn: Message) -> Message:
    if (role := _ROLES.get(_speaker(turn))) is None:
        raise RowError(f"{_speaker(turn)[:40]!r} is not a role. Use one of: {', '.join(_ROLES)}.")
    if role == "tool" and "from" in turn:
        role = "user"  # ShareGPT's form has no tool call for it to answer.
    extras = {key: turn[key] for key in ("name", "tool_calls", "tool_call_id") if turn.get(key)}
    return {"role": role, "content": _content(turn), **extras}


def _tools(tools: object) -> list[Message]:
    """Some data sets store the list as JSON text, and give each function without OpenAI's wrapper."""
    try:
        listed = json.loads(tools) if isinstance(tools, str) and tools else tools or []
    except (ValueError, RecursionError):
        listed = None
    functions: list[Any] = [None]
    if isinstance(listed, list):
        functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise RowError("`tools` is not a list of named functions. Write it as in an OpenAI chat completion request.")
    return [{"type": "function", "function": function} for function in functions]


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of_part, content)))
    return content if isinstance(content, str) else ""


def _text_of_part(part: object) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def _tokens(text: str) -> int:
    return -(-len(text) // _CHARACTERS_PER_TOKEN)


def _is_blank(content: object) -> bool:
    """An image alone is a prompt."""
    return not _media(content) and not _text(content).strip()


def _media(content: object) -> list[Message]:
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("type", "text") != "text"]


def _has_untagged_media(content: object) -> bool:
    """Only an inline image can be changed for each point."""
    images = (part.get("image_url") for part in _media(content))
    return not all(isinstance(image, dict) and str(image.get("url")).startswith("data:") for image in images)


def _is_sendable(value: object) -> bool:
    try:
        return bool(json.dumps(value, ensure_ascii=False).encode())
    except UnicodeEncodeError:  # Half of a surrogate pair, which AIPerf's JSON reader rejects.
        return False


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
