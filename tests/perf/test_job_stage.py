import gzip
import hashlib
import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from dynorig.sandbox.toolbox import toolbox
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job import runtime
from dynorig_perf.job.stage import stage
from tests.e2e.harness import ROOT
from tests.perf.test_workloads import ROWS, STAGED, lines

PACKED = gzip.compress(lines(row | {"timestamp": 0} for row in ROWS).encode("utf-8-sig"), mtime=0)
SHA256 = hashlib.sha256(PACKED).hexdigest()


@pytest.fixture(autouse=True)
def workloads(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(runtime, "RETRY_PAUSES_SECONDS", (0, 0))
    (tmp_path / "perf/workloads").mkdir(parents=True)
    return tmp_path / "perf/workloads"


@pytest.fixture
def site():
    """Gives each request the next of `answers`: a status, a body, and the length that it claims."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = server.answers.pop(0)
            self.send_response_only(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/trace.jsonl?signature=secret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def order(source, context=2048, **workload):
    return json.dumps({"workload": {"kind": "trace", "source": str(source), **workload}, "contextLength": context})


def test_a_url_is_retried_cleaned_and_not_fetched_again(site):
    site.answers = [(503, b"", None), (200, PACKED[:20], len(PACKED)), (200, PACKED, None)]

    staged = stage(order(site.url, sha256=SHA256.upper(), requests=2))

    assert list(map(json.loads, Path(staged["path"]).read_text().splitlines())) == STAGED[:2]
    assert staged["differences"][0].startswith("`timestamp` is ignored in 2 rows")
    assert (staged["sha256"], staged["rows"], staged["inputTokens"]) == (SHA256, 2, 1612)
    assert stage(order(site.url, sha256=SHA256, requests=2)) == staged


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(404, b"", None)], "answered HTTP 404"),
        ([(503, b"", None)] * 3, "answered HTTP 503"),
        ([(200, lines(ROWS).encode(), None)], f"benchmark.workload.sha256 is {SHA256}"),
        ([(200, b"version https://git-lfs.github.com/spec/v1\n", None)], "Git LFS pointer"),
    ],
)
def test_a_bad_source_is_refused_and_leaves_nothing(site, workloads, answers, message):
    site.answers = list(answers)

    with pytest.raises((InputError, RunError), match=message) as refusal:
        stage(order(site.url, sha256=SHA256))

    assert "secret" not in str(refusal.value)
    assert site.answers == []
    assert list(workloads.iterdir()) == []


def test_an_upload_is_awaited(tmp_path):
    (tmp_path / "part").write_bytes(PACKED)
    threading.Timer(0.2, (tmp_path / "part").rename, [tmp_path / "upload"]).start()

    assert stage(order(tmp_path / "upload", sha256=SHA256))["rows"] == 3


def test_a_workload_that_would_mostly_be_refused_is_not_staged(tmp_path):
    (tmp_path / "upload").write_bytes(PACKED)

    with pytest.raises(InputError, match="2 of 3 rows do not fit the context of 1,000"):
        stage(order(tmp_path / "upload", context=1000))


def start_job(work, summary, job_order):
    code = f"from dynorig_perf.job import runtime, stage; runtime.run_job({work}, {str(summary)!r})"
    env = {"DYNORIG_INPUT": job_order, "HF_TOKEN": "hf_marker"}
    return subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE)


def test_a_job_ends_on_sigterm_and_says_so(tmp_path):
    with start_job("stage.stage", tmp_path / "summary", order(tmp_path / "never")) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)

        assert job.wait(30) == 1
    assert "was stopped" in json.loads((tmp_path / "summary").read_text())["error"]


def test_a_summary_fits_the_termination_log_and_holds_no_token(tmp_path):
    with start_job("lambda order: {}[order]", tmp_path / "summary", "hf_marker " + "東" * 9000) as job:
        printed = job.stdout.read()

    summary = (tmp_path / "summary").read_bytes()
    assert len(summary) <= 4096
    assert "KeyError" in json.loads(summary)["error"]
    assert b"hf_marker" not in summary + printed


def test_a_fixed_workload_has_nothing_to_stage(workloads):
    order = {"workload": {"kind": "fixed", "inputTokens": 8, "outputTokens": 8, "requests": 1}, "contextLength": 64}

    assert (stage(json.dumps(order)), list(workloads.iterdir())) == ({}, [])


TRY_TOKENIZERS = """
import json, sys
from dynorig_perf.job.stage import InputError, stage
for folder in sys.argv[1:]:
    try:
        print(stage(json.dumps({"workload": {"kind": "fixed"}, "contextLength": 99, "untrustedTokenizer": folder})))
    except InputError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_tokenizer_is_refused_only_if_it_cannot_load_without_its_own_code(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    folders = [tmp_path / name for name in ("Own", "PreTrainedTokenizerFast")]
    for folder in folders:
        folder.mkdir()
        config = {"tokenizer_class": folder.name, "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
        (folder / "own.py").write_text("print('It ran.')")
    command = [toolbox(print).aiperf / "bin/python", "-c", TRY_TOKENIZERS, *folders, tmp_path / "absent"]

    done = subprocess.run(command, cwd=ROOT / "perf", env={"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)

    refusal, *others = done.stdout.splitlines()
    assert "set benchmark.trustTokenizerCode" in refusal
    assert others == ["{}", "{}"], done.stderr
