"""Made-up credentials in every place that can hold one, and every command that could show them."""

import functools
import http.server
import json
import shutil
import threading

import pytest
import yaml

from dynorig.tools.aiperf import aiperf_environment, generated_tokenizer
from dynorig_components.kube.api import Connection, KubeApi
from tests.e2e.harness import leaks, write_trace
from tests.infra.graphs.conftest import FILES, RECIPE
from tests.timed_server import TimedServer

# None has a well-known form, so only its name or its source can give it away.
NAMES = ("HF_TOKEN", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "DYNORIG_SECRET_STORE", "MINE")
HELD = {name: f"MadeUp{number}ForOneVariable" for number, name in enumerate(NAMES)}
WRITTEN = "MadeUp9InPlainText"
HOME = "{name: HF_HOME, value: /cache}"
FROM_THE_STACK = "{name: STORE, valueFrom: {secretKeyRef: {name: dynorig-secrets, key: STORE}}}"
SCRIPT = 'echo "The store is $STORE."\nexec python3 -m dynamo.vllm --model lab/tiny --max-model-len 4096'


@pytest.fixture
def trace_server(tmp_path):
    (tmp_path / "served").mkdir()
    write_trace(tmp_path / "served/trace.jsonl", 4, output_tokens=2)
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(f"{self.path} {self.headers}")

    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}/trace.jsonl", requests
        server.shutdown()


def write_graph(project, variable):
    """The worker prints the variable STORE as it starts."""
    config_map, graph = yaml.safe_load_all((FILES / "beta.yaml").read_text())
    worker = graph["spec"]["components"][1] | {"replicas": 1}
    graph["spec"]["components"][1] = worker
    (main,) = worker["podTemplate"]["spec"]["containers"]
    main |= {"command": ["bash", "-lc"], "args": [SCRIPT], "env": yaml.safe_load(f"[{HOME}, {variable}]")}
    (project.folder / "deploy.yaml").write_text(yaml.safe_dump_all([config_map, graph]))
    (project.folder / "team.yaml").write_text(f"{RECIPE}  processes: 1\n")


def test_no_credential_reaches_an_output_a_file_or_a_server_that_it_was_not_meant_for(project, trace_server):
    project.env |= HELD
    url, trace_requests = trace_server

    write_graph(project, f"{{name: NGC_API_KEY, value: {WRITTEN}}}")
    assert "secretKeyRef" in project.sh("dynorig run team.yaml --sandbox", code=2).output
    sets = f"--set serving.env.AWS_SECRET_ACCESS_KEY={WRITTEN} --set 'serving.args=[--api-key, {WRITTEN}]'"
    assert "serving.secretEnv" in project.sh(f"dynorig preview l4 {sets}", code=2).output
    project.sh(f"dynorig check l4 --json {sets} --set 'benchmark.workload.source={url}?key={WRITTEN}'", code=2)

    write_graph(project, FROM_THE_STACK)
    assert "dynorig-secrets" in project.sh("dynorig preview team.yaml --sandbox --json").stdout
    project.sh("dynorig run team.yaml --sandbox --keep")
    (kubeconfig,) = project.home.rglob("team/kubeconfig")
    api = KubeApi(Connection(namespace="dynorig-team", kubeconfig=str(kubeconfig)))
    (worker,) = api.list("pods", labelSelector="dynorig.io/role=worker")
    raw_log = api.request("GET", api.path("pods", f"{worker['metadata']['name']}/log")).text
    assert HELD["DYNORIG_SECRET_STORE"] in raw_log
    assert "The store is [hidden]." in project.sh("dynorig logs team.yaml --sandbox --tail 1000").stdout
    project.sh("dynorig down team.yaml --sandbox")
    assert any("The store is [hidden]." in log.read_text() for log in project.folder.glob("results/team/*/logs/*"))

    heard = []

    def quote_the_key(handler):
        heard.append(str(handler.headers))
        if handler.headers["User-Agent"] == "dynorig":
            return False
        handler.wfile.write(f"HTTP/1.0 401 No\r\n\r\n{handler.headers['Authorization']} has expired".encode())
        handler.close_connection = True
        return True

    with TimedServer() as server:
        server.intercept = quote_the_key
        benchmark = {"concurrency": 1, "warmup": {"requests": 0}, "workload": {"kind": "trace", "source": url}}
        options = f"--api-key-env MINE --out measured --set 'benchmark={json.dumps(benchmark)}'"
        assert "expired" in project.sh(f"dynorig measure {server.url} {options}", code=1, HF_HUB_OFFLINE="1").output

    # As an earlier release stored it.
    (result,) = project.results("team")
    assert result["valid"]
    config = result["provenance"]["config"]
    (main,) = config["manifestObjects"][1]["spec"]["components"][1]["podTemplate"]["spec"]["containers"]
    main["env"].append({"name": "NGC_API_KEY", "value": WRITTEN})
    main["args"][0] += f" --api-key {WRITTEN}"
    result["provenance"]["overrides"] = {"serving.env.AWS_SECRET_ACCESS_KEY": WRITTEN, "source": f"{url}?key={WRITTEN}"}
    earlier = project.folder.parent / "earlier.json"
    earlier.write_text(json.dumps(result))
    project.sh(f"dynorig report {earlier} results measured -o report.html && dynorig report {earlier} -o report.md")
    assert "holds [hidden]" in project.sh(f"dynorig init again --result {earlier}").output

    assert trace_requests
    assert HELD["MINE"] in str(heard)
    for secret in (*HELD.values(), WRITTEN):
        assert leaks(secret, project.transcript + str(trace_requests), project.folder, project.home) == []
        assert secret == HELD["MINE"] or secret not in str(heard)


def test_measure_runs_a_tokenizers_code_only_when_told_to_trust_it(project):
    folder, mark = project.folder / "tokenizer", project.folder / "ran"
    folder.mkdir()
    shutil.copy(generated_tokenizer(aiperf_environment(print), print, 16_384) / "tokenizer.json", folder)
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise RuntimeError('It ran.')\n")

    with TimedServer() as server:
        benchmark = "{concurrency: 1, warmup: {requests: 0}, workload: {requests: 2, outputTokens: 2}}"
        command = f"dynorig measure {server.url} --tokenizer tokenizer --set 'benchmark={benchmark}'"
        refused = project.sh(command, code=1, HF_HUB_OFFLINE="1")
        assert "benchmark.trustTokenizerCode" in refused.output
        assert not mark.exists()
        project.sh(f"{command} --set benchmark.trustTokenizerCode=true", code=1, HF_HUB_OFFLINE="1")
        assert mark.exists()
