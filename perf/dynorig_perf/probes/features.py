"""The probes, and how they are run and shown.

To add one, write a function, and list it in `PROBES` and in `specs.ProbeName`.
A probe returns if the feature works, and fails through its `Exchange`. It judges the protocol, never the wording.
"""

import base64
import re
import struct
import time
import zlib
from collections.abc import Callable, Iterable

from pydantic import ConfigDict

from dynorig_perf.client import Json, Reply, ServerClient, concurrently
from dynorig_perf.endpoint import Abilities
from dynorig_perf.probes.client import Chunk, Exchange, ProbeClient, ProbeError, ResponsesReply, Strict, shown_request
from dynorig_perf.quality import ProbeResult
from dynorig_perf.secrets import redact_error
from dynorig_perf.text import printable

_GREETING_TOKENS = 32
_IMAGE_TOKENS = 16
"""More than a template's placeholder for an image, and fewer than any vision encoder produces."""
# Special tokens such as <|channel> and <tool_call|>, and the plain tags of other model families.
_MARKUP = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|thinking|tool_call|function)[>=]|\[/?(?:THINK|TOOL_CALLS)\]", re.IGNORECASE
)
_MAX_TOKENS = 2048
_MOCK_TOKENS = 16
"""A mock worker never stops before its limit."""
_STORED_CHARACTERS = 2000


class _Weather(Strict):
    model_config = ConfigDict(extra="forbid", title="Weather")

    city: str


class _City(Strict):
    model_config = ConfigDict(extra="forbid", title="City")

    name: str
    districts: int
    coastal: bool


def chat(client: ProbeClient) -> None:
    exchange = client.chat(
        "Greet me in a few words.",
        max_tokens=min(client.max_tokens, _GREETING_TOKENS),
        stream=True,
        stream_options={"include_usage": True},
    )
    is_stream = exchange.reply and exchange.reply.content_type.startswith("text/event-stream")
    exchange.require(is_stream, "The reply is not an event stream.")
    events = [data.strip() for data in re.findall(r"^data:(.*)", exchange.text, re.MULTILINE)]
    chunks = [exchange.parse(Chunk, data, "An event is not a valid chunk") for data in events if data != "[DONE]"]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    exchange.require(any(each.delta.text or each.delta.thoughts for each in choices), "The stream has no text.")
    exchange.require(any(each.finish_reason for each in choices), "The stream ends without a finish_reason.")
    if not (usage := chunks[-1].usage):
        exchange.fail("The stream ends without usage, although stream_options.include_usage asked for it.")
    exchange.require(usage.prompt_tokens > 0 and usage.completion_tokens > 0, "The usage counts no tokens.")
    adds_up = usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    exchange.require(adds_up, "The usage's total_tokens is not the sum of its prompt and completion tokens.")
    exchange.require(events[-1] == "[DONE]", "The stream does not end with `data: [DONE]`.")


def responses(client: ProbeClient) -> None:
    exchange = client.send("/v1/responses", input="Greet me in a few words.", max_output_tokens=client.max_tokens)
    response = exchange.parse(ResponsesReply, exchange.text, "The reply is not a valid response object")
    parts = [part for item in response.output if item.type == "message" for part in item.content or []]
    has_text = any(part.type == "output_text" and part.text.strip() for part in parts)
    exchange.require(has_text, "The output has no message with output_text.")


def tools(client: ProbeClient) -> None:
    name, question = "get_weather", "What is the weather in Lisbon right now? Use the tool."
    function = {"name": name, "description": "Gets a city's weather.", "parameters": _Weather.model_json_schema()}
    # `required` would use guided decoding, which hides a wrong parser.
    offer: Json = {"tools": [{"type": "function", "function": function}], "tool_choice": "auto"}
    first = client.chat(question, **offer)
    message = first.message
    if not message.tool_calls and (name in message.text or _MARKUP.search(message.text)):
        first.fail("The tool call was left in the text. Check the server's tool-call parser.")
    if not message.tool_calls:
        first.fail("The reply has no tool call. Check the server's chat template and tool-call parser.")
    _require_no_markup(first, "tool-call parser")
    for call in message.tool_calls:
        first.require(call.function.name == name, f"The call is not to {name}, the only tool that was offered.")
        first.parse(_Weather, call.function.arguments, "The call's arguments do not follow the tool's schema")
    reason = first.completion.choices[0].finish_reason
    first.require(reason == "tool_calls", f"The finish_reason of a tool call is {reason}, not tool_calls.")

    calls = [call.model_dump() for call in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 21 degrees."} for call in calls]
    turn = {"role": "assistant", "content": message.text, "tool_calls": calls}
    second = client.chat(question, turn, *results, **offer)
    second.require(not second.message.tool_calls, "The model ignores the tool's result. Check the chat template.")
    second.require_answer()
    _require_no_markup(second, "tool-call parser")


def reasoning(client: ProbeClient) -> None:
    def ask(thinking: bool) -> Exchange:
        switch = {"enable_thinking": thinking, "thinking": thinking}  # Chat templates read one name or the other.
        exchange = client.chat("What is 17 plus 25? Be brief.", chat_template_kwargs=switch)
        _require_no_markup(exchange, "reasoning parser")
        return exchange

    on, off = concurrently(ask, [True, False])
    thoughts = on.message.thoughts
    on.require(thoughts, "With thinking on, the reply has no separate reasoning. Check the server's reasoning parser.")
    # A very short thought can be the answer itself.
    is_repeated = thoughts in on.require_answer() and len(thoughts.split()) > 8
    on.require(not is_repeated, "The reasoning is repeated in the answer. Check the server's reasoning parser.")
    off.require(not off.message.thoughts, "With thinking off, the reply still has reasoning.")
    off.require_answer()


def image(client: ProbeClient) -> None:
    """Dynamo's TensorRT-LLM worker leaves the image out of `prompt_tokens`, so a changed answer is evidence too."""
    text = {"type": "text", "text": "Name the main colour of the image in one word. Without an image, say none."}
    picture = {"type": "image_url", "image_url": {"url": client.image_url or _red_square()}}
    contents: list[list[Json]] = [[picture, text], [text], [text]]
    shown, blind, blind_again = concurrently(client.chat, contents)
    answer = _words(shown.require_answer())
    usage, blind_usage = shown.completion.usage, blind.completion.usage
    if usage and blind_usage and usage.prompt_tokens >= blind_usage.prompt_tokens + _IMAGE_TOKENS:
        return
    without = {_words(each.message.text) for each in (blind, blind_again)}
    shown.require(answer not in without, "The image was ignored: it changed neither the answer nor prompt_tokens.")
    shown.require(len(without) == 1, "The image added no prompt tokens, and the answer varies even without it.")


def json(client: ProbeClient) -> None:
    # The prompt names no key, so only a server that applies the schema can follow it.
    schema = {"name": "city", "strict": True, "schema": _City.model_json_schema()}
    exchange = client.chat("Describe Lisbon in JSON.", response_format={"type": "json_schema", "json_schema": schema})
    exchange.parse(_City, exchange.require_answer(), "The answer does not follow the schema")


PROBES: dict[str, Callable[[ProbeClient], None]] = {
    probe.__name__: probe for probe in (chat, responses, tools, reasoning, image, json)
}


def run_probes(
    names: Iterable[str],
    server: ServerClient,
    model: str,
    *,
    simulated: bool,
    context_length: int | None = None,
    image_url: str | None = None,
    abilities: Abilities | None = None,
) -> list[ProbeResult]:
    max_tokens = _MOCK_TOKENS if simulated else min(_MAX_TOKENS, (context_length or 2 * _MAX_TOKENS) // 2)
    client = ProbeClient(server, model, max_tokens, image_url, abilities or Abilities())

    def run(name: str) -> ProbeResult:
        began, result = time.monotonic(), ProbeResult(name=name, status="passed")
        try:
            PROBES[name](client)
        except ProbeError as error:
            reply = error.exchange.reply
            result = ProbeResult(
                name=name,
                status="failed",
                detail=str(error),
                request=shorten(shown_request(error.exchange), _STORED_CHARACTERS),
                reply=shorten(_shown_reply(reply), _STORED_CHARACTERS) if reply else None,
            )
        if simulated:
            result = ProbeResult(name=name, status="not judged", detail="Mock workers produce random text.")
        return result.model_copy(update={"seconds": round(time.monotonic() - began, 3)})

    return concurrently(run, dict.fromkeys(names))


def describe(result: ProbeResult, characters: int = _STORED_CHARACTERS) -> str:
    """The outcome, and for a failure the request and the reply, each on one line that is safe for a terminal."""
    lines = [f"Probe {result.name}: {result.status}. {result.detail}"]
    if result.request:
        lines.append(f"  Request: {shorten(result.request, characters)}")
        lines.append(f"  Reply: {shorten(result.reply or 'none', characters)}")
    return "\n".join(printable(line).rstrip() for line in lines)


def shorten(text: str, characters: int) -> str:
    """Keeps both ends, because a stream's usage and a completion's finish_reason come last."""
    half = characters // 2
    return text if len(text) <= characters else f"{text[: half - 5]} ... {text[-half:]}"


def _require_no_markup(exchange: Exchange, parser: str) -> None:
    if found := _MARKUP.search(exchange.message.text):
        exchange.fail(f"The model's markup {found[0]} leaked into the answer. Check the server's {parser}.")


def _shown_reply(reply: Reply) -> str:
    is_error = not reply.ok or '"error"' in reply.text
    return f"HTTP {reply.status} {redact_error(reply.text) if is_error else reply.text}"


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _red_square(side: int = 224) -> str:
    """A PNG as a data URL."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)  # 8-bit RGB
    pixels = zlib.compress((b"\0" + b"\xff\0\0" * side) * side, 9)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
