"""Plays a server's habits in simulated time, and records each stream as AIPerf does with dynorig's hook."""

import json
import random
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise

from dynorig_perf.client import Reply, ServerClient
from dynorig_perf.endpoint import Endpoint
from dynorig_perf.runner.aiperf_hooks import describe_prompt, describe_stream
from dynorig_perf.runner.server import count_silent_tokens
from tests.perf.exports import START_NS

PROSE = [" the", " server", " answer", "s", ",", " and", " its", " measure", "ment", " is", " right", ".", " We"]


@dataclass(frozen=True)
class Habits:
    """By default: one word after 100 ms, and then 50 a second."""

    asked: int = 128
    ends_after: int | None = None
    step_ms: float = 20
    """The time that each token takes."""
    per_chunk: tuple[int, int] = (1, 1)
    words: tuple[str, ...] = (" word",)
    markers: tuple[int, ...] = ()
    """The places of tokens that a parser swallows."""
    silent_from: int | None = None
    sends_empty: bool = False
    """Whether a chunk without text is sent."""
    thought: int = 0
    thought_field: str | None = "reasoning"
    """None hides the reasoning."""
    thought_usage: str | None = "within"
    """How the usage shows it: `within` the completion tokens, `apart` from them, or not at all."""
    buffer_events: int = 1
    buffer_ms: float = 0
    finish_reason: str | None = "length"
    finish_delay_ms: float = 0
    error: dict | None = None
    role_first: bool = False
    model: str = "model"
    prompt_words: int = 1000
    counted_prompt: int | None = None
    rejection: str | None = None

    @property
    def tokens(self):
        return min(self.asked, self.ends_after or self.asked)


def play(habits, rng):
    """The events with their arrival times, and when the last token had arrived."""

    def chunk(delta, reason=None):
        return {"model": habits.model, "choices": [{"delta": delta, "finish_reason": reason}]}

    events, made, at = [(1, chunk({"role": "assistant", "content": ""}))] * habits.role_first, 0, 0
    while made < habits.tokens:
        places = range(made, made := min(habits.tokens, made + rng.randint(*habits.per_chunk)))
        at, delta = 100 + (made - 1) * habits.step_ms, {}
        for place in places:
            field = habits.thought_field if place < habits.thought else "content"
            if field and place not in habits.markers and place < (habits.silent_from or habits.tokens):
                delta[field] = delta.get(field, "") + rng.choice(habits.words)
        events += [(at, chunk(delta))] if delta or habits.sends_empty else []
    at += habits.finish_delay_ms
    thought, prompt = min(habits.thought, made), habits.counted_prompt or habits.prompt_words
    usage = {"prompt_tokens": prompt, "total_tokens": prompt + made}
    usage["completion_tokens"] = made - thought * (habits.thought_usage == "apart")
    usage |= {"completion_tokens_details": {"reasoning_tokens": thought}} if thought and habits.thought_usage else {}
    events += [(at, habits.error or chunk({}, habits.finish_reason)), (at, {"choices": [], "usage": usage}), (at, None)]

    def arrival(place):
        passed_on = events[min(len(events) - 1, place + habits.buffer_events - 1 - place % habits.buffer_events)][0]
        return passed_on + (-passed_on % habits.buffer_ms if habits.buffer_ms else 0)

    return [(arrival(place), event) for place, (_, event) in enumerate(events)]


def tried(habits, chats=None, when_instructed=None):
    """What the trial before the points finds. A system prompt gives the server the habits `when_instructed`."""

    class Transport:
        def open(self, method, path, body, seconds):
            now = when_instructed if body["messages"][0]["role"] == "system" else habits
            events = play(replace(now, asked=body["max_completion_tokens"]), random.Random(0))
            return nullcontext((Reply(path, 200, ""), [f"data: {json.dumps(event)}" for _, event in events]))

    return count_silent_tokens(ServerClient(Transport()), Endpoint(url="", model=habits.model, tokenizer=""), chats)


def recorded(habits, number=0, start_ms=0, seed=0):
    """One line of an export."""
    body = {"messages": [{"role": "user", "content": " word" * habits.prompt_words}], "max_tokens": habits.asked}
    events = [] if habits.rejection else play(habits, random.Random(f"{seed}-{number}"))
    start = START_NS + round(start_ms * 1e6)
    metadata = {
        "session_num": number,
        "conversation_id": f"session_{number:06}",
        "request_start_ns": start,
        "request_end_ns": start + round((events[-1][0] if events else 1) * 1e6),
        "dynorig": json.loads(json.dumps(describe_prompt(body) | describe_stream(events))),
    }
    if habits.rejection:
        return {"metadata": metadata, "metrics": {}, "error": {"code": 400, "message": habits.rejection}}
    deltas = [(at, choice["delta"]) for at, event in events for choice in (event or {}).get("choices", ())]
    texts = [(at, delta) for at, delta in deltas if any(text for key, text in delta.items() if key != "role")]
    if not texts:
        return {"metadata": metadata, "metrics": {}, "error": {"type": "InvalidInferenceResultError", "message": ""}}
    times, usage = [at for at, _ in texts], events[-2][1]["usage"]
    thought = usage.get("completion_tokens_details", {}).get("reasoning_tokens")
    length = max(usage["completion_tokens"], thought or 0)
    tpot = (times[-1] - times[0]) / (length - 1) if length > 1 else None
    metrics = {
        "time_to_first_token": times[0],
        "time_to_first_output_token": next((at for at, delta in texts if delta.get("content")), None),
        "request_latency": times[-1],
        "inter_chunk_latency": [later - earlier for earlier, later in pairwise(times)] or None,
        "inter_token_latency": tpot,
        "output_token_throughput_per_user": 1000 / tpot if tpot else None,
        "output_sequence_length": length,
        "osl_mismatch_diff_pct": (length / habits.asked - 1) * 100,
        "usage_reasoning_tokens": thought,
        **{f"usage_{name}": usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
    }
    return {"metadata": metadata, "metrics": {key: {"value": x} for key, x in metrics.items() if x is not None}}


def one_by_one(all_habits, seed=0):
    """The records of requests that each start when the one before has ended."""
    records, start_ms = [], 0
    for number, habits in enumerate(all_habits):
        records.append(recorded(habits, number, start_ms, seed))
        start_ms = (records[-1]["metadata"]["request_end_ns"] - START_NS) / 1e6
    return records
