"""Conversations and open-loop load in the benchmark Job, under bare Pulumi."""

import json

from tests.e2e.harness import SMALL
from tests.perf.test_workloads import lines


def test_kv_routing_finds_a_conversations_history_at_a_request_rate(project):
    rows = [
        {"session_id": session, "input_length": 100 if turn else 2000, "output_length": 8, "delay": 50 * turn}
        for turn in range(4)
        for session in range(15)
    ]
    (project.folder / "trace.jsonl").write_text(lines(rows))
    workload = {"kind": "trace", "source": "trace.jsonl"}

    def configure(router):
        benchmark = SMALL | {"concurrency": None, "requestRate": 10, "goodput": {"ttftMs": 60_000}}
        serving = {"workers": 4, "router": router, "kvEvents": router == "kv"}
        config = {"recipe": "b200", "cluster": {"kind": "sandbox"}, "serving": serving}
        project.write_stack("sandbox", benchmark=benchmark | {"workload": workload}, **config)

    def up(router):
        configure(router)
        project.sh("pulumi up -s sandbox --yes --skip-preview")
        return project.json("pulumi stack output -s sandbox --json")["metrics"]["points"]

    configure("round-robin")
    exported = 'eval "$(dynorig sandbox up)" && python -c "import json, os; print(json.dumps(dict(os.environ)))"'
    project.env = json.loads(project.sh(exported).stdout)

    (round_robin,), (kv,) = up("round-robin"), up("kv")

    assert kv["cacheHitPercent"] > round_robin["cacheHitPercent"] + 10
    assert (kv["requests"]["complete"], kv["conversations"], kv["goodPercent"]) == (60, 15, 100)
