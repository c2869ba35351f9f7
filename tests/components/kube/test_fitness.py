import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from dynorig.config.load import load_plan
from dynorig_components import cluster_check
from dynorig_components.kube.api import Connection, KubeApi, load_context
from dynorig_components.kube.fitness import check_cluster
from dynorig_perf import events
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
from tests.e2e.harness import ROOT

GRAPHS = "/apis/nvidia.com/v1beta1/namespaces/team/dynamographdeployments"
CLAIM = "/api/v1/namespaces/team/persistentvolumeclaims/cache"


def kubeconfig(server, name="one", current=True):
    config = {
        "clusters": [{"name": name, "cluster": {"server": server}}],
        "users": [{"name": name, "user": {"token": "t"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }
    return yaml.safe_dump(config | ({"current-context": name} if current else {}))


@pytest.fixture
def cluster():
    """Two nodes, which the sandbox cannot show."""
    default = {"name": "nfs", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    objects = {
        GRAPHS: {"items": []},
        CLAIM: {"spec": {"accessModes": ["ReadWriteOnce"]}},
        "/api/v1/namespaces/team": {},
        "/api/v1/namespaces/team/pods": {"items": []},
        "/api/v1/nodes": {"items": [{}, {}]},
        "/apis/storage.k8s.io/v1/storageclasses": {"items": [{"metadata": default}]},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            found = objects.get(self.path.partition("?")[0])
            self.send_response(404 if found is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(found).encode())

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["spec"]["resourceAttributes"]
            self.send_response(201)
            self.end_headers()
            allowed = (asked["verb"], asked["resource"]) not in check.denied
            self.wfile.write(json.dumps({"status": {"allowed": allowed}}).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def check(needs=(), **settings):
        connection = {"namespace": "team", "kubeconfig": kubeconfig(f"http://127.0.0.1:{server.server_port}")}
        spec = {"kind": "existing", "namespace": "team", **settings}
        args = {"connection": connection, "cluster": spec, "graph": "gemma", "stack": "b200"}
        return check_cluster(args | dict(needs))

    check.objects, check.denied = objects, []
    yield check
    server.shutdown()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"claim": "cache"}, "cache is ReadWriteOnce.* 2 nodes"),
        ({"claim": "absent"}, "no PVC absent"),
        ({"accessMode": "ReadWriteOnce"}, "cluster.accessMode"),
        ({"storageClass": "efs"}, "no storage class efs. Choose one of: nfs"),
        ({"pullSecret": "ngc"}, "no Secret ngc"),
        ({"namespace": "absent"}, "absent does not exist"),
    ],
)
def test_a_cluster_that_cannot_run_the_stack_is_refused_by_key(cluster, settings, said):
    with pytest.raises(RunError, match=said) as refusal:
        cluster(**settings)

    assert events.parse(str(refusal.value).splitlines()[-1]) == Event(
        EventKind.GPU_STATE, "GPU state: no worker is running, so no GPU is held."
    )


def test_one_node_may_use_a_claim_that_is_not_shared(cluster):
    cluster.objects["/api/v1/nodes"] = {"items": [{}]}

    assert cluster(claim="cache") == {}


def test_a_missing_platform_is_named(cluster):
    del cluster.objects[GRAPHS]

    with pytest.raises(RunError, match="The Dynamo platform is missing"):
        cluster()


def test_multi_node_workers_need_both_apis_and_the_right_to_release_them(cluster):
    needs = {"spansNodes": True}
    with pytest.raises(RunError, match="need LeaderWorkerSet and Volcano"):
        cluster(needs)
    cluster.objects["/apis/leaderworkerset.x-k8s.io"] = {}
    with pytest.raises(RunError, match=r"need Volcano.*restart the Dynamo operator"):
        cluster(needs)
    cluster.objects["/apis/scheduling.volcano.sh"] = {}
    assert cluster(needs) == {}

    cluster.denied = [("delete", "leaderworkersets")]
    assert cluster() == {}
    with pytest.raises(RunError, match="may not delete leaderworkersets in team"):
        cluster(needs)


def test_a_fabric_must_be_there_unless_its_nodes_may_still_join(cluster):
    def nodes(*efas):
        offers = [{"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": count} for count in efas]
        cluster.objects["/api/v1/nodes"] = {"items": [{"status": {"allocatable": each}} for each in [{}, *offers]]}

    with pytest.raises(RunError, match="no ComputeDomains"):
        cluster({"computeDomain": True})
    cluster.objects["/apis/resource.nvidia.com"] = {}
    nodes()
    assert cluster({"computeDomain": True, "efas": 8}) == {}
    nodes("0", "8")
    assert cluster({"efas": 8}) == cluster({"efas": 16}, waitForCapacity="1h") == {}
    with pytest.raises(RunError, match=r"needs 16 of vpc\.amazonaws\.com/efa, but no GPU node has more than 8 "):
        cluster({"efas": 16})


@pytest.mark.parametrize(
    ("stack", "serving", "needs"),
    [
        ("b200", "{}", {}),
        ("b200", "{gpusPerWorker: 16, nodesPerWorker: 2, transport: tcp}", {"spansNodes": True}),
        ("b200", "{gpusPerWorker: 4, prefill: {gpusPerWorker: 2}, transport: efa}", {"efas": 4}),
        ("gb200", "{gpusPerWorker: 8, nodesPerWorker: 2}", {"spansNodes": True, "computeDomain": True}),
    ],
)
def test_the_cluster_is_asked_only_for_what_the_deployment_uses(stack, serving, needs):
    plan = load_plan(stack, sets=["hardware.nodes=2", f"serving={serving}", "serving.workers=1"], cwd=ROOT)

    assert cluster_check._needs(plan.deployment) == needs


def test_a_graph_whose_workers_the_frontend_would_take_is_refused_unless_it_is_the_stacks_own(cluster):
    cluster.objects[GRAPHS] = {"items": [{"metadata": {"name": "gemma-2", "labels": {"dynorig.io/stack": "b200"}}}]}
    assert cluster() == {}

    cluster.objects[GRAPHS] = {"items": [{"metadata": {"name": "gemma-2"}}]}
    with pytest.raises(RunError, match="already has the graph gemma-2"):
        cluster()


def test_a_list_of_kubeconfigs_is_searched_as_kubectl_does(tmp_path, monkeypatch):
    (tmp_path / "a").write_text(kubeconfig("http://127.0.0.1:1", "one", current=False))
    (tmp_path / "b").write_text(kubeconfig("http://127.0.0.1:2", "two"))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'a'}:{tmp_path / 'absent'}:{tmp_path / 'b'}")

    assert load_context(None, None).context_name == "two"
    assert load_context(None, "one").cluster.server == "http://127.0.0.1:1"
    with pytest.raises(RunError, match=r"no context named three \(it has: one, two\)"):
        load_context(None, "three")


def test_a_dead_api_server_is_named_once_patience_ends():
    api = KubeApi(Connection(namespace="team", kubeconfig=kubeconfig("http://127.0.0.1:1")), patience_seconds=0)

    with pytest.raises(RunError, match=r"127\.0\.0\.1:1 has not answered"):
        api.list("pods")
