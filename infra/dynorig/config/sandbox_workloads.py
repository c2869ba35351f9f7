"""The workloads that the sandbox serves and a prediction replays. The same arguments always give the same bytes."""

import json
import math
import random
from itertools import count

ROWS = 240
SHAPES = ("small", "timed", "real")
BLOCK_TOKENS = 512
REAL_CONTEXT = 262_144
_SENTENCE = "what would a king say of love and war when the night is long and his good friends have gone to sea"


def trace(rows: int = ROWS, shape: str = "small") -> bytes:
    """Agents' conversations in the Mooncake format: a row shares most of its blocks with the others of its agent."""
    if shape == "timed":  # The small trace, at 10 requests a second.
        untimed = enumerate(map(json.loads, trace(rows).splitlines()))
        return "".join(json.dumps({"timestamp": 100 * at, **row}) + "\n" for at, row in untimed).encode()
    chance, fresh = random.Random(0), count()
    # Few enough rows an agent that it matters whether they all reach the same worker.
    agents = max(1, rows // (6 if shape == "small" else 60))
    system_prompt = [next(fresh) for _ in range(6 if shape == "small" else 0)]
    histories = [list(system_prompt) for _ in range(agents)]
    lines = []
    for row in range(rows):
        if shape == "small":
            input_length, output_length = chance.randint(4096, 7168), chance.randint(40, 80)
        else:
            input_length, output_length = _real_lengths(chance, row)
        history = chance.choice(histories)
        blocks = math.ceil(input_length / BLOCK_TOKENS)
        shared = blocks - 1 - blocks // 50
        history += [next(fresh) for _ in range(shared - len(history))]
        hash_ids = history[:shared] + [next(fresh) for _ in range(blocks - shared)]
        lines.append(json.dumps({"input_length": input_length, "output_length": output_length, "hash_ids": hash_ids}))
    return ("\n".join(lines) + "\n").encode()


def _real_lengths(chance: random.Random, row: int) -> tuple[int, int]:
    """As in the published trace: medians of 64K in and 400 out, a long tail of answers, and 1 row in 27 too long."""
    output_length = min(32_000, max(1, round(chance.lognormvariate(math.log(400), 2.05))))
    if row % 27 == 26:
        return chance.randint(REAL_CONTEXT + 1, REAL_CONTEXT + 60_000), output_length
    return min(225_000, max(1024, round(chance.lognormvariate(math.log(62_000), 0.6)))), output_length


def questions(rows: int = 1319) -> bytes:
    """Sums in GSM8K's format, and as many as it has."""
    chance, lines = random.Random(0), []
    for _ in range(rows):
        running, added = chance.randint(2, 60), chance.randint(2, 40)
        question = f"A cluster has {running} nodes, and {added} more join it. How many nodes does it have now?"
        lines.append(json.dumps({"question": question, "answer": f"{running} + {added}\n#### {running + added}"}))
    return ("\n".join(lines) + "\n").encode()


def sharegpt(rows: int = ROWS) -> bytes:
    chance = random.Random(0)

    def turn(speaker: str) -> dict[str, str]:
        return {"from": speaker, "value": " ".join(chance.choices(_SENTENCE.split(), k=chance.randint(20, 200)))}

    return json.dumps(
        [{"id": f"c{row}", "conversations": [turn("human"), turn("gpt")]} for row in range(rows)]
    ).encode()
