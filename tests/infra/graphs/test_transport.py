import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.checks.findings import result_warnings
from dynorig.program.provenance import manifest_changes
from dynorig_components.deployment import shell
from dynorig_components.deployment.components import worker_components
from dynorig_components.deployment.transport import efa_traffic

EFA = "vpc.amazonaws.com/efa"
EXISTING = "cluster={kind: existing, namespace: ours}"
TCP = "serving.transport=tcp"
GB200 = "hardware={instanceType: p6e-gb200.36xlarge, nodes: 2}"
RECIPE = """\
hardware: {instanceType: p5en.48xlarge, nodes: 2}
serving:
  name: split
  model: lab/tiny
  engine: vllm
  image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0-efa
  contextLength: 4096
  gpusPerWorker: 2
  prefill: {gpusPerWorker: 8}
benchmark:
  workload: {kind: fixed, requests: 4, inputTokens: 64, outputTokens: 8}
"""
START = "              exec python3 -m dynamo.trtllm --model-path $MODEL"
HOME = "- {name: HF_HOME, value: /opt/models}"
INFINIBAND = [
    ('{gpu: "1"}}', '{gpu: "1", custom: {rdma/ib: "1"}}}'),
    (HOME, f"{HOME}\n            - {{name: UCX_TLS, value: 'rc,cuda_copy'}}"),
]
ASKS_FOR_EFA = ("{limits: {gpu:", f'{{limits: {{custom: {{{EFA}: "1"}}, gpu:')


@pytest.fixture
def split(graph):
    graph.write("team.yaml", RECIPE)
    return graph


def env(worker):
    return {name: entry.get("value") for name, entry in worker.env.items()}


def changes(plan):
    return "\n".join(manifest_changes(plan, plan.deployment.manifest))


def script(*lines):
    return START, "".join(f"              {line}\n" for line in lines) + START


@pytest.mark.parametrize(
    ("sets", "transport"),
    [
        ([], "efa"),
        ([GB200, "serving.prefill.gpusPerWorker=4"], "efa"),
        ([TCP], "tcp"),
        ([EXISTING], "unknown"),
        (["serving.prefill=null"], None),
    ],
)
def test_a_recipe_gets_a_fabric_only_where_dynorig_can_set_it_up_and_traffic_needs_it(split, sets, transport):
    plan = split.plan("team.yaml", *sets)

    assert (plan.transport, plan.needs_efa, plan.needs_compute_domain) == (transport, transport == "efa", False)
    assert ("FI_PROVIDER" in json.dumps(plan.deployment.manifest)) == (transport == "efa")


def test_check_shows_the_transport(split):
    assert split.checked()["transport"] == "efa"
    assert "\nTransport  efa\n" in split.review("team.yaml").as_text()


def test_only_a_worker_with_a_whole_node_is_privileged_and_the_others_share_the_efas(split):
    whole, shared = worker_components(split.plan("team.yaml").deployment)

    assert split.said() == ""
    assert [each.resources("limits") for each in (whole, shared)] == [
        {"nvidia.com/gpu": "8", EFA: "16"},
        {"nvidia.com/gpu": "2", EFA: "4"},
    ]
    assert whole.main["securityContext"]["privileged"]
    assert shared.main["securityContext"] == {"runAsUser": 0, "capabilities": {"add": ["IPC_LOCK"]}}
    assert env(shared)["FI_EFA_USE_HUGE_PAGE"] == "0"


@pytest.mark.parametrize(
    ("engine", "choice"),
    [
        ("vllm", '"kv_connector_extra_config":{"backends":["LIBFABRIC"]}'),
        ("sglang", "'SGLANG_DISAGGREGATION_NIXL_BACKEND': 'LIBFABRIC'"),
        ("trtllm", "'TRTLLM_NIXL_KVCACHE_BACKEND': 'LIBFABRIC'"),
    ],
)
def test_each_engine_is_told_to_use_libfabric(split, engine, choice):
    plan = split.plan("team.yaml", f"serving.engine={engine}")

    assert all(choice in str([each.main["args"], env(each)]) for each in worker_components(plan.deployment))


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        (["serving.image=nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.5.0"], "vllm-runtime:1.4.0-efa, or set `serving.tr"),
        (["serving.image=lab/default:1.5.0"], "If you built EFA into this image"),
        (["hardware.instanceType=g6.xlarge"], "g6.xlarge has no EFA"),
        (["hardware.instanceType=g5.48xlarge"], "EFA without RDMA"),
        (["hardware.instanceType=p4d.24xlarge", "serving.gpusPerWorker=1"], "would get 0.5 of its 4 EFAs"),
        (["serving.engine=sglang", "serving.engineConfig.disaggregation-transfer-backend=mooncake"], "needs NIXL"),
        (["serving.transport=nvlink"], "NVLink does not join nodes with NVIDIA-H200"),
        ([GB200, "serving.transport=nvlink", "serving.workers=2", "serving.prefill.gpusPerWorker=4"], "one pod on"),
    ],
)
def test_a_fabric_that_could_not_work_is_refused(split, sets, words):
    assert words in split.said(*sets)


def test_an_own_image_passes_if_the_user_vouches_for_it(split):
    assert split.said("serving.image=lab/ours:1.5.0", "serving.transport=efa") == ""


def test_nvlink_brings_a_compute_domain_that_every_worker_claims_in_one_clique(split):
    sets = [GB200, "serving.transport=nvlink", "serving.prefill.gpusPerWorker=4"]
    plan = split.plan("team.yaml", *sets)

    (domain,) = plan.deployment.extra_objects
    assert (plan.needs_compute_domain, plan.needs_efa, domain["kind"]) == (True, False, "ComputeDomain")
    for worker in worker_components(plan.deployment):
        (claim,) = worker.pod["resourceClaims"]
        (term,) = worker.pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert claim["resourceClaimTemplateName"] == domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
        assert worker.main["resources"]["claims"] == [{"name": claim["name"]}]
        assert term["topologyKey"] == "nvidia.com/gpu.clique"
        assert term["labelSelector"]["matchLabels"].items() <= worker.metadata["labels"].items()
        assert (env(worker)["NCCL_MNNVL_ENABLE"], env(worker)["UCX_CUDA_IPC_ENABLE_MNNVL"]) == ("1", "y")
        assert "--enable-sleep-mode" in worker.main["args"]
    assert "no proof that the KV cache took it" in split.said(*sets, warning=True)


@pytest.mark.parametrize(
    ("sets", "transport", "has_domain", "proven", "variable"),
    [
        ([], "efa", False, {"decode": ["kv", "nccl"], "prefill": ["kv", "nccl"]}, ("NCCL_DEBUG", "INFO")),
        (["serving.prefill=null"], "efa", False, {"agg": ["nccl"]}, ("NCCL_DEBUG", "INFO")),
        ([GB200], "efa", True, {"decode": ["kv"], "prefill": ["kv"]}, ("NCCL_MNNVL_ENABLE", "1")),
        ([GB200, "serving.prefill=null"], "nvlink", True, {}, ("NCCL_MNNVL_ENABLE", "1")),
        ([GB200, TCP], "tcp", False, {}, ("NCCL_MNNVL_ENABLE", "0")),
    ],
)
def test_workers_that_span_nodes_use_nvlink_where_it_joins_them(split, sets, transport, has_domain, proven, variable):
    sets = [*sets, "serving.gpusPerWorker=8", "serving.nodesPerWorker=2", "hardware.nodes=4"]
    plan = split.plan("team.yaml", *sets)

    assert split.said(*sets) == ""
    assert (plan.transport, plan.needs_compute_domain) == (transport, has_domain)
    assert len(plan.deployment.extra_objects) == has_domain
    assert efa_traffic(plan.deployment) == proven
    assert all(variable in env(each).items() for each in worker_components(plan.deployment))


def test_a_graph_for_infiniband_is_refused_on_eks_and_runs_as_written_elsewhere(graph):
    graph.use("alpha", *INFINIBAND)
    plan = graph.plan("team.yaml", EXISTING)

    assert "`serving.transport: tcp`" in graph.said()
    assert (plan.transport, changes(plan), graph.said(EXISTING)) == ("rdma", "", "")


def test_a_result_says_that_nothing_proves_rdma(graph):
    findings = graph.use("alpha", *INFINIBAND).review("team.yaml", EXISTING).findings

    assert any("is rdma, with no proof that the KV cache" in each for each in result_warnings(findings.problems))


def test_a_graph_that_asks_for_no_fabric_is_tcp_and_its_result_says_so(graph):
    findings = graph.use("alpha").review("team.yaml").findings

    assert any("exchange the KV cache over TCP" in each for each in result_warnings(findings.problems))
    assert graph.use("beta").plan("team.yaml").transport is None


def test_a_graph_for_efa_gains_only_the_logging_that_proves_it(graph):
    plan = graph.use("alpha", ASKS_FOR_EFA).plan("team.yaml")

    assert (plan.transport, graph.said()) == ("efa", "")
    assert {name for each in worker_components(plan.deployment) for name in each.env} == {
        "MODEL",
        "HF_HOME",
        "UCX_LOG_LEVEL",
    }
    assert "request 18 in all" in graph.use("alpha", ASKS_FOR_EFA, ("replicas: 1", "replicas: 9")).said()


def test_tcp_removes_what_is_for_rdma_and_lists_each_removal(graph):
    pod = """\
      extraPodMetadata: {annotations: {networking.gke.io/interfaces: "[]", team: ours}}
      extraPodSpec:
        volumes: [{name: engine, configMap: {name: engine}}, {name: ib, hostPath: {path: /dev/infiniband}}]
"""
    graph.use(
        "alpha",
        *INFINIBAND,
        (HOME, f"{HOME}\n            - {{name: NCCL_IB_DISABLE, value: '1'}}"),
        ("      extraPodSpec:\n        volumes: *volumes\n", pod),
        ("<<: *main", "<<: *main\n          securityContext: {privileged: true}"),
        script('UCX_NET_DEVICES="$(ls /sys)"', ': "${UCX_NET_DEVICES:?none}"', "export UCX_NET_DEVICES", "export A=1"),
    )
    plan = graph.plan("team.yaml", TCP)
    writer = worker_components(plan.deployment)[1]

    assert graph.said(TCP) == ""
    assert writer.resources("limits") == {"nvidia.com/gpu": "1"}
    assert writer.metadata["annotations"] == {"team": "ours"}
    assert writer.env.keys() == {"MODEL", "HF_HOME", "NCCL_IB_DISABLE"}
    assert writer.main["args"][0].startswith("export A=1\nexec python3")
    for removed in ("[rdma/ib]", "[UCX_TLS]", "volumes[ib]", "interfaces]", ".privileged"):
        assert f"{removed}: removed" in changes(plan)
    assert 'args: removed "export UCX_NET_DEVICES"' in changes(plan)


def test_tcp_takes_libfabric_out_of_vllms_connector(graph):
    connector = {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"backends": ["LIBFABRIC"], "a": 1}}
    graph.script(f"python3 -m dynamo.vllm --model lab/tiny --kv-transfer-config '{json.dumps(connector)}' --seed 1")

    settings = graph.plan("team.yaml", TCP).deployment.groups[0].options.settings

    assert (settings["kv-transfer-config"]["kv_connector_extra_config"], settings["seed"]) == ({"a": 1}, "1")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("export A=1 UCX_NET_DEVICES=mlx5_0:1", "gets UCX_NET_DEVICES from"),
        ('test -n "$UCX_TLS"', "uses the value of UCX_TLS"),
    ],
)
def test_tcp_is_refused_where_a_script_cannot_be_changed_safely(graph, line, words):
    assert words in graph.use("alpha", *INFINIBAND, script(line)).said(TCP)


STATEMENTS = st.sampled_from(["export GONE=1", "GONE='a b'", "export KEPT=$KEPT.", "GONE=2 printenv KEPT", "echo hi"])
FORMS = st.sampled_from(["{}\n", "{}; ", "{} && ", "if true; then\n  {}\nfi\n", "{} # note\n"])


@given(st.lists(st.tuples(FORMS, STATEMENTS), max_size=5))
def test_a_script_without_a_variable_does_all_else_as_before(parts):
    def run(text):
        done = subprocess.run(["bash", "-c", text], env={"KEPT": "k", "PATH": "/usr/bin:/bin"}, capture_output=True)
        return done.returncode, done.stdout, done.stderr

    text = "".join(form.format(statement) for form, statement in parts) + "printenv KEPT"
    edited = shell.without_variables(text, lambda name, value: name == "GONE")

    assert "GONE" not in edited
    assert run(edited) == run(text)


SPANS = ["serving.prefill=null", "serving.gpusPerWorker=16", "serving.nodesPerWorker=2"]


@pytest.mark.parametrize(
    ("transport", "name", "wrong", "right"),
    [
        ("efa", "NCCL_NET", "Socket", "AWS Libfabric"),
        ("efa", "NCCL_NET_PLUGIN", "none", "ofi"),
        ("efa", "NCCL_DEBUG_FILE", "/tmp/nccl.log", "/dev/stderr"),
        ("efa", "NCCL_DEBUG_SUBSYS", "COLL", "INIT,COLL"),
        ("efa", "NCCL_SOCKET_IFNAME", "ib0", "^lo,docker"),
        ("efa", "FI_PROVIDER", "tcp", "efa"),
        ("efa", "FI_PROVIDER", "^efa", "^tcp"),
        ("tcp", "NCCL_NET", "IB", "Socket"),
    ],
)
def test_a_variable_that_defeats_the_transport_is_refused(split, transport, name, wrong, right):
    sets = [*SPANS, f"serving.transport={transport}"]

    assert f"has {name}={wrong}, which" in split.said(*sets, f"serving.env.{name}={wrong}")
    assert split.said(*sets, f"serving.env.{name}={right}") == ""


def test_nccls_variables_are_free_where_it_stays_on_one_node(split):
    assert split.said("serving.env.NCCL_NET=Socket") == ""


def test_a_scripts_variable_that_defeats_efa_is_refused(graph):
    assert "has FI_PROVIDER=tcp" in graph.use("alpha", ASKS_FOR_EFA, script("export FI_PROVIDER=tcp")).said()


def test_a_worker_with_no_efa_in_a_graph_that_asks_for_it_is_refused(graph):
    said = graph.use("alpha", ('{gpu: "1"}}', f'{{gpu: "1", custom: {{{EFA}: "1"}}}}}}')).said()

    assert "Reader requests none" in said
    assert "Writer" not in said


def test_huge_pages_must_fit_what_a_node_reserves(graph):
    def said(size):
        return graph.use("alpha", ASKS_FOR_EFA, (f'{EFA}: "1"', f'{EFA}: "1", hugepages-2Mi: {size}')).said()

    assert said("5120Mi") == ""
    assert "10,256Mi hold 1 of them" in said("6Gi")


def secured(graph, context, *edits):
    return graph.use("alpha", ("<<: *main", f"<<: *main\n          securityContext: {context}"), *edits)


def test_privileged_workers_that_must_share_a_node_are_refused(graph):
    assert "is privileged" in secured(graph, "{privileged: true}", ASKS_FOR_EFA).said()
    assert graph.said("hardware.nodes=2") == ""
    assert "is privileged" in graph.said("hardware.nodes=2", warning=True)
    assert "privileged" not in secured(graph, "{privileged: true}", script("export CUDA_VISIBLE_DEVICES=3")).said()


def test_a_pod_that_forbids_escalation_is_not_made_privileged(graph):
    secured(graph, "{allowPrivilegeEscalation: false}", ('gpu: "1"', 'gpu: "8"'), ('gpu: "2"', 'gpu: "8"'))
    plan = graph.plan("team.yaml", "serving.transport=efa")

    assert [each.main["securityContext"].get("privileged") for each in worker_components(plan.deployment)] == [
        True,
        None,
    ]


def test_a_compute_domain_must_fit_one_ultraserver(split):
    sets = [GB200, *SPANS, "serving.gpusPerWorker=8", "serving.workers=5", "hardware.nodes=10"]

    assert "hardware.blockNodes: is 9" in split.said(*sets)
    assert split.said(*sets, "hardware.blockNodes=18") == ""
    assert "or add nodes" in split.said(*sets, "serving.transport=efa", "hardware.nodes=5", "serving.gpusPerWorker=4")
