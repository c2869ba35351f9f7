"""A generated log of agents, whose prefix sharing is known to the token."""

import random
from collections.abc import Iterator
from typing import Any

_SYLLABLES = ("ka", "zu", "mi", "xo", "ve", "qua", "bri", "ny")


def agent_log(requests: int, system_tokens: int = 1200) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each row, and how many of its prompt's tokens an earlier one had. A word is a token, and so is a role."""
    rng = random.Random(0)

    def message(role: str, words: int, syllables: int) -> dict[str, str]:
        vocabulary = ["".join(rng.choices(_SYLLABLES, k=syllables)) for _ in range(40)]
        return {"role": role, "content": " ".join(rng.choices(vocabulary, k=words))}

    def tokens(messages: list[dict[str, str]]) -> int:
        return sum(2 + each["content"].count(" ") for each in messages)

    systems = [message("system", system_tokens + 150 * number, 2) for number in range(4)]
    chats: list[list[dict[str, str]]] = [[] for _ in range(12)]
    used, now = set(), 1_750_000_000.0
    for _ in range(requests):
        chat = rng.choice(chats)
        if not chat or len(chat) > 20 or rng.random() < 0.1:
            chat[:] = [rng.choice(systems)]
            shared = tokens(chat) if chat[0]["content"] in used else 0
            used.add(chat[0]["content"])
        else:
            shared = tokens(chat[:-1])
        # Tokens differ in length from message to message, as those of prose and code do.
        chat.append(message("user", rng.randint(20, 400), rng.randint(1, 3)))
        output = rng.randint(10, 80)
        now += rng.expovariate(8)
        usage = {"prompt_tokens": tokens(chat), "completion_tokens": output}
        yield {"timestamp": now, "request": {"model": "agent", "messages": list(chat)}, "usage": usage}, shared
        chat.append(message("assistant", output, 2))
