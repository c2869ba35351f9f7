"""Chat files, in ShareGPT's form (`conversations`, `from`, `value`) or OpenAI's (`messages`, `role`, `content`)."""

import json
from collections.abc import Iterator
from typing import Any

from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads.request import Request, RowError, unknown_keys

DEFAULT_OUTPUT_TOKENS = 256
CHARACTERS_PER_TOKEN = 4
"""The model's tokenizer is not available offline, so prompt lengths are estimates."""

_KEYS = ("id", "conversations", "messages", "system", "tools")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "observation"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
}
_USE_ALL = "Set benchmark.workload.turns to all to send them."

Message = dict[str, Any]


class ChatReader:
    def __init__(self, spec: WorkloadSpec) -> None:
        self._all_turns = spec.turns == "all"
        self._output_tokens = spec.output_tokens or DEFAULT_OUTPUT_TOKENS
        self._conversations = 0

    def __call__(self, row: dict[str, Any]) -> Iterator[Request]:
        """Yields nothing for a conversation that has no usable prompt; the public file holds some."""
        if "input_length" in row:
            raise RowError("this is a row of a trace. Set benchmark.workload.kind to trace.")
        turns = row.get("conversations", row.get("messages"))
        turns = [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        return self._every_turn(row, turns) if self._all_turns else self._first_turn(row, turns)

    def _first_turn(self, row: dict[str, Any], turns: list[Message]) -> Iterator[Request]:
        speakers = [_speaker(turn) for turn in turns]
        prompts = [turn for turn, speaker in zip(turns, speakers, strict=True) if speaker in ("human", "user")]
        content = _content(prompts[0]) if prompts else None
        if not _is_sendable(text := _text(content)):
            return
        dropped = {
            f"System prompts are dropped from {{}}. {_USE_ALL}": row.get("system")
            or {"system", "developer"} & {*speakers},
            f"Tools are dropped from {{}}. {_USE_ALL}": row.get("tools"),
            f"Later user turns are dropped from {{}}. {_USE_ALL}": len(prompts) > 1,
            f"Images and other parts that are not text are dropped from {{}}. {_USE_ALL}": isinstance(content, list)
            and not all(map(_text_of_part, content)),
        }
        changes = [*(change for change, applies in dropped.items() if applies), *unknown_keys(row, _KEYS)]
        yield Request({"text": text}, _tokens(text), self._output_tokens, changes=changes)

    def _every_turn(self, row: dict[str, Any], turns: list[Message]) -> Iterator[Request]:
        """One request for each place where the assistant speaks next. The history holds the file's own answers."""
        messages = [_message(turn) for turn in turns]
        if row.get("system"):
            messages.insert(0, {"role": "system", "content": row["system"]})
        tools, changes = _tools(row.get("tools")), unknown_keys(row, _KEYS)
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        whole = json.dumps([messages, tools], ensure_ascii=False)
        if first is None or not messages[first]["content"] or not _is_sendable(whole):
            return
        if any(message["role"] in ("assistant", "tool") for message in messages[:first]):
            # The public file splits long chats. Many chat templates reject one that starts with an answer.
            changes.append("Answers that come before the first user turn are dropped from {}.")
            messages[:first] = [message for message in messages[:first] if message["role"] in ("system", "developer")]
        for message in messages:
            if not isinstance(message["content"], str | list) and "tool_calls" not in message:
                raise RowError(f"a message from {message['role']} has no text. Give it `content`, or remove it.")
        self._conversations += 1
        common = {"session_id": f"s{self._conversations}", "output_length": self._output_tokens}
        common |= {"tools": tools} if tools else {}
        tokens, opens = _tokens(json.dumps(tools)) if tools else 0, True
        for end, message in enumerate(messages, 1):
            tokens += _tokens(_text(message["content"]))
            if message["role"] in ("user", "tool") and (end == len(messages) or messages[end]["role"] == "assistant"):
                clean = {**common, "messages": messages[:end]}
                yield Request(clean, tokens, self._output_tokens, opens, changes if opens else ())
                opens = False


def _speaker(turn: Message) -> str:
    return str(turn.get("from", turn.get("role"))).strip().lower()


def _content(turn: Message) -> object:
    return turn.get("value", turn.get("content"))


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
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise RowError("`tools` is not a list of objects. Write it as in an OpenAI chat completion request.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text_of_part, content)))
    return content if isinstance(content, str) else ""


def _text_of_part(part: object) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def _tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)


def _is_sendable(text: str) -> bool:
    try:
        return bool(text.strip().encode())
    except UnicodeEncodeError:  # Half of a surrogate pair, which AIPerf's JSON reader rejects.
        return False
