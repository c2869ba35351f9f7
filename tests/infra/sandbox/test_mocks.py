import hashlib
import json

import httpx
import pytest

from dynorig.config.sandbox_layer import overlay
from dynorig.sandbox.hub.server import Hub, Request
from dynorig.sandbox.mocks.metrics import engine_page
from dynorig.sandbox.mocks.nvidia_smi import report
from dynorig.sandbox.node.images import Registry
from dynorig_perf.telemetry.prometheus import read_page
from tests.perf.test_telemetry import VLLM


@pytest.fixture
def registry(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with Registry({"tokenizer": str(tmp_path), "dynamo": "/dynamo"}, ("127.0.0.1", 0)) as server:
        yield server


def test_any_tag_of_an_engines_image_is_served_with_matching_digests(registry):
    manifest = registry.find("nvidia/ai-dynamo/sglang-runtime", "9.9.9-dev.1")
    (layer,) = json.loads(manifest)["layers"]
    content = registry.find("nvidia/ai-dynamo/sglang-runtime", layer["digest"])

    assert f"sha256:{hashlib.sha256(content).hexdigest()}" == layer["digest"]
    assert b"dynamo/sglang/__main__.py" in content
    assert b"dynamo/vllm/__main__.py" not in content
    assert registry.find("mirror/sglang-runtime", "1.5.0") == manifest


def test_an_unknown_image_or_a_real_digest_is_not_found(registry):
    assert registry.find("nvidia/ai-dynamo/vllm-runtim", "1.5.0") is None
    assert registry.find("nvidia/ai-dynamo/vllm-runtime", "sha256:" + "0" * 64) is None


@pytest.mark.parametrize(
    "workload", [{"kind": "trace"}, {"kind": "trace", "schedule": "timestamps"}, {"kind": "sharegpt"}]
)
def test_the_hub_serves_the_workload_that_replaces_a_url(workload):
    layer = overlay({"benchmark": {"workload": workload | {"source": "https://example.com/workload"}}})
    url = httpx.URL(layer["benchmark"]["workload"]["source"])

    with Hub(("127.0.0.1", 0), {}) as hub:
        response = hub.respond(Request("GET", url.path, dict(url.params), None, ""))

    assert (response.status, b"timestamp" in response.body) == (200, "schedule" in workload)


@pytest.mark.parametrize(
    ("names", "dynamo", "signals"),
    [
        (None, True, {"inFlight"}),
        ("sglang", True, {"inFlight", "running", "waiting", "kvUsage", "preemptions"}),
        ("vllm", False, {"running", "waiting", "kvUsage", "preemptions"}),
        ("llamacpp", False, {"running", "waiting"}),
    ],
)
def test_a_mock_emits_only_the_metrics_that_its_engine_has(names, dynamo, signals):
    ((source, values),) = read_page(engine_page(VLLM, names, dynamo=dynamo).splitlines(), "w").items()

    assert (source.engine, values.keys()) == (names, signals)


def test_nvidia_smi_lists_idle_gpus_and_rejects_what_it_cannot_answer():
    assert [line[:6] for line in report(["-L"], 2)] == ["GPU 0:", "GPU 1:"]
    assert report(["--query-gpu=index,memory.used", "--format=csv,noheader,nounits"], 2) == ["0, 0", "1, 0"]
    assert report(["--query-compute-apps=pid", "--format=csv,noheader"], 2) == []
    with pytest.raises(SystemExit, match="topo -m"):
        report(["topo", "-m"], 2)
