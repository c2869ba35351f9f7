"""How a probe talks to a server, which parts of the OpenAI API's replies it relies on, and how it fails."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from dynorig_perf.client import CHAT, Json, NoReplyError, Reply, ServerClient
from dynorig_perf.endpoint import Abilities


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class Function(Strict):
    name: str
    arguments: str


class ToolCall(Strict):
    id: str = Field(min_length=1)
    type: Literal["function"]
    function: Function


class Message(Strict):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """vLLM's newer name for `reasoning_content`."""
    tool_calls: list[ToolCall] | None = None

    @property
    def text(self) -> str:
        return (self.content or "").strip()

    @property
    def thoughts(self) -> str:
        return (self.reasoning_content or self.reasoning or "").strip()


class Usage(Strict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Choice(Strict):
    message: Message
    finish_reason: Literal["stop", "length", "tool_calls"]


class Completion(Strict):
    object: Literal["chat.completion"]
    choices: list[Choice] = Field(min_length=1, max_length=1)
    usage: Usage | None = None


class ChunkChoice(Strict):
    delta: Message
    finish_reason: Literal["stop", "length"] | None = None


class Chunk(Strict):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: Usage | None = None


class OutputPart(Strict):
    type: str
    text: str = ""


class OutputItem(Strict):
    type: str
    content: list[OutputPart] | None = None


class ResponseUsage(Strict):
    input_tokens: PositiveInt
    output_tokens: PositiveInt


class ResponsesReply(Strict):
    """The reply of `/v1/responses`."""

    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: ResponseUsage


_Model = TypeVar("_Model", bound=BaseModel)


class ProbeError(Exception):
    def __init__(self, reason: str, exchange: "Exchange") -> None:
        super().__init__(reason)
        self.exchange = exchange


@dataclass(frozen=True)
class Exchange:
    """One request and its reply. A failure shows both."""

    path: str
    body: Json
    reply: Reply | None

    def fail(self, reason: str) -> NoReturn:
        raise ProbeError(reason, self)

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            self.fail(reason)

    def parse(self, model: type[_Model], text: str, reason: str) -> _Model:
        try:
            return model.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            self.fail(f"{reason} ({where}{': ' if where else ''}{first['msg']}).")

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

    @property
    def completion(self) -> Completion:
        return self.parse(Completion, self.text, "The reply is not a valid chat completion")

    @property
    def message(self) -> Message:
        return self.completion.choices[0].message

    def require_answer(self) -> str:
        """The message's text, which must not be empty."""
        if not self.message.text and self.completion.choices[0].finish_reason == "length":
            self.fail("The model reached the token limit before it began its answer.")
        self.require(self.message.text, "The answer is empty.")
        return self.message.text


@dataclass(frozen=True)
class ProbeClient:
    server: ServerClient
    model: str
    max_tokens: int
    """Room for a model that thinks before it answers."""
    image_url: str | None
    abilities: Abilities

    def send(self, path: str, **fields: Any) -> Exchange:
        """Sends no penalty or `min_tokens`, which multi-token prediction rejects."""
        body = {"model": self.model, "temperature": 0, **fields}
        try:
            reply = self.server.post(path, body)
        except NoReplyError as error:
            Exchange(path, body, None).fail(f"The request got no complete reply ({error.reason}).")
        exchange = Exchange(path, body, reply)
        exchange.require(reply.status == 200, f"The server answered with HTTP {reply.status}.")
        return exchange

    def chat(self, content: str | list[Json], *later: Json, max_tokens: int = 0, **fields: Any) -> Exchange:
        """Sends a user's message, followed by any `later` messages."""
        messages = [{"role": "user", "content": content}, *later]
        fields[self.abilities.limit_field] = max_tokens or self.max_tokens
        return self.send(CHAT, messages=messages, **fields)


def shown_request(exchange: Exchange) -> str:
    return f"POST {exchange.path} {json.dumps(exchange.body)}"
