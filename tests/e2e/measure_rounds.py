"""Measures the rounds in a JSON file, each a list of every graph's `--set` values, and keeps workers between them."""

import json
import sys
from pathlib import Path

from dynorig.cli.signals import attend
from dynorig.config.load import load_plan, load_settings
from dynorig.lifecycle.rounds import RunRequest
from dynorig.lifecycle.runner import running
from dynorig.lifecycle.stacks import StackRef, open_for_deploying


def main(name, file):
    rounds, found = json.loads(Path(file).read_text()), []
    progress, interrupts = attend(f"dynorig down {name}")
    ref = StackRef.of(load_settings(name))
    with open_for_deploying(ref, progress, keep=False) as stack, running(stack, interrupts) as runner:
        for number, graphs in enumerate(rounds, start=1):
            requests = [
                RunRequest(load_plan(name, sets=sets), Path(f"out/{number}.{position}").absolute())
                for position, sets in enumerate(graphs, start=1)
            ]
            found.append(runner.measure(requests, last=number == len(rounds), keep_workers=True))
    Path("outcomes.json").write_text(json.dumps([list(map(fields, outcomes)) for outcomes in found]))
    sys.exit(runner.summary.teardown_failure)


def fields(outcome):
    return {
        "failure": str(outcome.failure or ""),
        "keptWorkers": outcome.kept_workers,
        "poolSeconds": outcome.pool_seconds,
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
