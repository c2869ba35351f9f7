"""The whole life of a stack under bare Pulumi."""

import json
import socket

import httpx

from tests.e2e.harness import SMALL, TOKEN, eventually, leaks, write_trace

PODS = "kubectl -n dynorig-sandbox get pods -l dynorig.io/role={} -o name"


def changed(project):
    steps = project.json("pulumi preview -s sandbox --json")["steps"]
    return {step["urn"].rpartition("::")[2] for step in steps if step["op"] != "same"}


def short_diff(project):
    diff = project.sh("pulumi preview -s sandbox --diff").stdout
    assert len(diff.splitlines()) < 150, diff
    return diff


def completion_through(project, port_forward):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    forward = project.start(port_forward.replace("8000:8000", f"{port}:8000"))
    try:
        forward.until("Forwarding from")
        request = {"model": "nvidia/Gemma-4-31B-IT-NVFP4", "messages": [{"role": "user", "content": "Hi"}]}
        return httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request | {"max_tokens": 8}, timeout=60)
    finally:
        forward.process.kill()
        forward.process.wait()


def test_up_measures_changes_redo_only_what_they_touch_and_destroy_leaves_the_results(project):
    write_trace(project.folder / "trace.jsonl", 24, padding=2_800_000)  # More than a ConfigMap holds.
    workload = {"kind": "trace", "source": "trace.jsonl"}

    def configure(concurrency, **serving):
        benchmark = SMALL | {"concurrency": concurrency, "workload": workload}
        config = {"recipe": "b200", "cluster": {"kind": "sandbox"}, "serving": {"workers": 2, **serving}}
        project.write_stack("sandbox", benchmark=benchmark, **config)

    def up():
        shown = project.sh("pulumi up -s sandbox --yes --skip-preview").output
        assert "Saved " in shown
        assert "[dynorig:" not in shown
        return project.json("pulumi stack output -s sandbox --json")

    configure(4)
    project.commit()
    exported = project.sh(
        'eval "$(dynorig sandbox up)" && python -c "import json, os; print(json.dumps(dict(os.environ)))"'
    )
    project.env = json.loads(exported.stdout) | {"HF_TOKEN": TOKEN + "\n"}
    assert "server-graph" in changed(project)

    first = up()
    assert first["endpoint"] == "http://gemma4-31b-agg-b200-agentic-frontend.dynorig-sandbox.svc.cluster.local:8000"
    assert (first["metrics"]["valid"], first["metrics"]["simulated"]) == (True, True)
    assert first["metrics"]["provenance"]["gitCommit"] == project.sh("git rev-parse HEAD").stdout.strip()
    assert first["metrics"]["points"][0]["requests"]["complete"] == 24
    for key in ("outputTokensPerSecondPerGpu", "userTokensPerSecondP50", "ttftMsP50"):
        assert first[key] == first["metrics"]["points"][0][key] > 0
    assert first["bestLoad"] == "concurrency 4, simulated"
    assert completion_through(project, first["portForward"]).json()["choices"][0]["message"]["content"]
    assert "simulated" in project.sh("dynorig smoke sandbox").stderr
    assert "2 workers hold 2 GPUs" in project.sh("dynorig status sandbox").stdout
    project.sh("pulumi up -s sandbox --yes --skip-preview --expect-no-changes")
    workers, frontend = (project.sh(PODS.format(role)).stdout for role in ("worker", "frontend"))

    configure([4, 8])
    assert changed(project) == {"benchmark-job", "benchmark-wait"}
    assert "benchmark.concurrency" in short_diff(project)
    second = up()
    kept, added = second["metrics"]["points"]
    best = max(kept, added, key=lambda point: point["outputTokensPerSecond"])
    assert second["bestLoad"] == f"concurrency {best['concurrency']}, simulated"
    assert second["ttftMsP50"] == best["ttftMsP50"]
    assert (kept["reused"], added["reused"], added["coldStart"]) == (True, False, "freshPrompts")
    assert 30 < added["cacheHitPercent"] < 51  # The rows share half of their tokens; a warm cache would hold all.
    assert project.sh(PODS.format("worker")).stdout == workers

    configure(4, engineConfig={"kv_cache_config": {"free_gpu_memory_fraction": 0.9}})
    assert "free_gpu_memory_fraction: 0.93 => 0.9" in short_diff(project)
    project.sh("printf %sRotated $HF_TOKEN | pulumi config set -s sandbox --secret hfToken")
    project.sh("pulumi preview -s sandbox --diff --refresh")
    assert [point["reused"] for point in up()["metrics"]["points"]] == [False]
    assert not set(project.sh(PODS.format("worker")).stdout.split()) & set(workers.split())
    assert project.sh(PODS.format("frontend")).stdout == frontend
    project.sh("pulumi stack export -s sandbox")
    project.sh("kubectl -n dynorig-sandbox get all,configmaps,dynamographdeployments -o yaml")
    project.sh("kubectl -n dynorig-sandbox get pods -o name | xargs -n1 kubectl -n dynorig-sandbox logs")
    (state,) = project.home.rglob("sandbox/pulumi")
    assert leaks(TOKEN, project.transcript, project.folder / "results", project.folder / "stacks", state) == []

    project.sh("pulumi destroy -s sandbox --yes --skip-preview")
    assert "dynorig" not in project.sh("kubectl get namespaces,dynamographdeployments,pods -A -o name").stdout
    assert eventually(lambda: not project.json("kubectl get persistentvolumes -o json")["items"], 30)
    assert [result["valid"] for result in project.results("sandbox")] == [True] * 3
    assert len({log.parent for log in project.folder.glob("results/sandbox/*/logs/*.main.log")}) == 3

    configure(4)
    project.sh("dynorig sandbox down")
    assert project.sh("git status --porcelain").stdout == ""
    assert eventually(lambda: not project.processes(), 10), project.processes()
