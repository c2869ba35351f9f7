"""The parts of the OpenAI API's replies that clients rely on. Other keys are ignored."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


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


class Response(Strict):
    """The reply of `/v1/responses`."""

    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: ResponseUsage
