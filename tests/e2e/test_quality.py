"""Probes and accuracy: under `measure` on a scripted model and on real llama.cpp."""

import json
import re
import shlex
import socket
import subprocess

import pytest

from dynorig.config.load import load_plan
from dynorig.sandbox.real_models import real_models_for, real_repositories
from dynorig.sandbox.toolbox import llama_cpp
from dynorig_perf.client import HttpTransport, ServerClient
from dynorig_perf.probes.features import PROBES, run_probes
from tests.e2e.harness import ROOT, SMALL, Project, eventually
from tests.scripted_model import scripted_model

TINY = {"kind": "fixed", "inputTokens": 32, "outputTokens": 4, "requests": 4}


def test_measure_scores_30_percent_of_wrong_answers_as_70_and_fails_a_min_of_90(tmp_path):
    project = Project(tmp_path)
    rows = [{"question": f"What is item {n}?", "answer": 1000 + n if n < 20 else f"Town {n}"} for n in range(40)]
    (project.folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def answer(prompt):
        if not (found := re.search(r"What is item (\d+)\?", prompt)):
            return "Hello there."
        n = int(found[1])
        value = rows[n + 1 if n % 10 < 3 else n]["answer"]
        return f"It is {value}." if n % 10 == 9 else f"Let me think about 7.\n#### {str(value).lower()}"

    accuracy = {"source": "questions.jsonl", "min": 0.9, "concurrency": 8}
    settings = shlex.quote(json.dumps(SMALL | {"workload": TINY, "probes": list(PROBES), "accuracy": accuracy}))
    with scripted_model(answer=answer) as server:
        command = f"dynorig measure {server.url} --out out --set benchmark={settings}"
        output = project.sh(command, code=1, HF_HUB_OFFLINE="1").output

    result = json.loads((project.folder / "out/result.json").read_text())
    score = {key: result["accuracy"][key] for key in ("task", "score", "total", "unparsed", "failed", "met")}
    assert score == {"task": "custom", "score": 0.7, "total": 40, "unparsed": 4, "failed": 0, "met": False}
    assert (result["accuracy"]["low"], result["accuracy"]["high"]) == pytest.approx((0.5457, 0.8193), abs=1e-4)
    assert (result["valid"], [point["valid"] for point in result["points"]]) == (False, [True])
    assert [probe["status"] for probe in result["probes"]] == ["passed"] * len(PROBES)
    assert "below the benchmark.accuracy.min of 90.0%" in output
    assert {(body["temperature"], body["max_completion_tokens"]) for body in server.requests[-40:]} == {(0, 2048)}


def test_real_llama_cpp_passes_the_probes_that_a_small_model_can_and_fails_one_it_cannot(tmp_path):
    plan = load_plan("cpu", cwd=ROOT)
    model = real_repositories(real_models_for(plan.deployment), print)[plan.serving.model][plan.serving.model_file]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --alias small --threads 1 --parallel 4 --ctx-size 4096 --offline"
    client = ServerClient(HttpTransport(f"http://127.0.0.1:{port}"), post_seconds=300)
    log = tmp_path / "llama.log"

    with log.open("w") as file:
        command = [llama_cpp(print) / "bin/llama-server", "--model", model, *flags.split()]
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        assert eventually(lambda: "server is listening" in log.read_text(), 120), log.read_text()
        names = ["chat", "responses", "json", "image"]
        results = {
            result.name: result for result in run_probes(names, client, "small", simulated=False, context_length=96)
        }
    finally:
        server.kill()
        server.wait()

    assert [name for name in names if results[name].status == "passed"] == ["chat", "responses", "json"], results
    assert "image input is not supported" in results["image"].reply
