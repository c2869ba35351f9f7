"""Faults on an `existing` cluster, which here is a sandbox that dynorig knows only by its kubeconfig.

Most tests share one namespace and one PVC, as a team would, so the model is downloaded once. Each test deploys the
settings that it needs, so any of them runs alone.
"""

import json
import shlex
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import yaml

from dynorig.automation.workspace import scratch_variables
from dynorig.config.load import load_plan
from dynorig.lifecycle.teardown import INTERRUPTED
from dynorig.program.placement import worker_placement
from dynorig.program.preparation import trial_pods
from dynorig.sandbox.handle import as_namespace_root
from dynorig.tools.installers import pulumi_bin
from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin
from dynorig_components.admission_check import warn_of_pods
from dynorig_components.kube.admission import try_pods
from dynorig_components.manifests.pods import PodSetup
from dynorig_perf.errors import RunError
from tests.e2e.harness import HUB, ROOT, SMALL, TOKEN, Project, eventually, write_trace
from tests.faults.hub import HubRule
from tests.infra.graphs.conftest import Graph

DRAFT = "google/gemma-4-31B-it-assistant"
UP = "pulumi up -s team --yes --skip-preview"
NEVER_LOADS = {"env": {"DYNORIG_MOCK_LOAD_SECONDS": "3000"}}
CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "cache"},
    "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "100Gi"}}},
}


class Team(Project):
    def __init__(self, folder, cluster, namespace):
        super().__init__(folder)
        self.namespace = namespace
        path = [pulumi_bin(print), kubernetes_plugin_bin(print), cluster.kubectl_bin]
        variables = scratch_variables(self.home / "pulumi", path)
        self.env |= variables | {
            "PATH": f"{self.env['PATH']}:{variables['PATH']}",
            "KUBECONFIG": str(cluster.kubeconfig),
        }
        write_trace(self.folder / "trace.jsonl", 24)
        self.sh(f"kubectl create namespace {namespace} && kubectl -n {namespace} create -f - <<< '{json.dumps(CLAIM)}'")
        self.configure()
        self.sh("pulumi stack init team")

    def configure(self, *, serving=None, cluster=None, **benchmark):
        self.write_stack(
            "team",
            recipe="b200",
            cluster={"kind": "existing", "namespace": self.namespace, "claim": "cache", **(cluster or {})},
            download={"endpoint": HUB},
            serving={"workers": 1, **(serving or {})},
            benchmark=SMALL | {"workload": {"kind": "trace", "source": "trace.jsonl"}} | benchmark,
        )

    def names(self, what):
        return self.sh(f"kubectl -n {self.namespace} get {what} -o name").stdout.split()

    def workers(self):
        return self.names("pods -l dynorig.io/role=worker")

    def outputs(self):
        return self.json("pulumi stack output -s team --json")

    def failed_up(self, **env):
        output = self.sh(UP, code=255, **env).output
        assert "Traceback" not in output
        return " ".join(output.split())


@pytest.fixture(scope="module")
def team(cluster, tmp_path_factory):
    return Team(tmp_path_factory.mktemp("team"), cluster, "team")


@pytest.fixture
def newcomer(cluster, tmp_path):
    """A team with a namespace of its own, an empty PVC and nothing deployed."""
    return Team(tmp_path, cluster, f"new-{uuid.uuid4().hex[:8]}")


class Tenant(Team):
    """Has the documented Role in one namespace, which has a quota, no LimitRange and Pod Security `baseline`."""

    def __init__(self, folder, cluster):
        super().__init__(folder, cluster, "tenant")
        quota = "requests.cpu=8,requests.memory=32Gi,requests.nvidia.com/gpu=1,limits.cpu=24,limits.memory=96Gi"
        for command in (
            "label namespace tenant pod-security.kubernetes.io/enforce=baseline",
            f"create quota share --hard={quota}",
            "create priorityclass low --value=-10",
            "create serviceaccount user",
            "create serviceaccount pods",
            f"create -f {ROOT}/docs/tenant-role.yaml",
            "create rolebinding user --role=dynorig --serviceaccount=tenant:user",
        ):
            self.sh(f"kubectl -n tenant {command}")
        config = yaml.safe_load(cluster.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": self.sh("kubectl -n tenant create token user").stdout.strip()}
        self.kubeconfig = self.home / "kubeconfig"
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self.env["KUBECONFIG"] = str(self.kubeconfig)

    def trial(self, stack, *sets, **setup):
        plan = load_plan(stack, sets=["cluster={kind: existing, namespace: tenant}", *sets], cwd=ROOT)
        trials = trial_pods(plan, PodSetup(claim="cache", **setup), worker_placement(plan))
        connection = {"namespace": "tenant", "kubeconfig": str(self.kubeconfig)}
        return {"connection": connection, "pods": json.dumps([vars(each) for each in trials])}

    def refusal(self, stack, *sets, **setup):
        with pytest.raises(RunError) as refused:
            try_pods(self.trial(stack, *sets, **setup))
        return str(refused.value)


@pytest.fixture(scope="module")
def tenant(cluster, tmp_path_factory):
    return Tenant(tmp_path_factory.mktemp("tenant"), cluster)


@pytest.fixture(autouse=True)
def _open_hub(cluster):
    cluster.set_hub({})


def fault(name):
    return {"env": {"DYNORIG_MOCK_FAULT": name}}


def test_a_tenant_is_told_what_to_set_for_each_refusal(tenant):
    gemma = tenant.refusal("b200", "cluster.localDisk=/mnt/nvme", limit_ratio=1)
    assert gemma.count("would reject") == 1
    assert "Set serving.capabilities to []" in gemma
    assert "Unset cluster.localDisk" in gemma
    assert "allows requests.nvidia.com/gpu=1, but the pods need 8" in gemma

    too_large = tenant.refusal("b200", "serving.capabilities=[]", "serving.workers=1", limit_ratio=1)
    assert "would reject" not in too_large
    assert "allows requests.cpu=8, but the pods need 8050m" in too_large

    assert "no PriorityClass with name high" in tenant.refusal("l4", patch={"spec": {"priorityClassName": "high"}})
    assert "Set cluster.limitRatio" in warn_of_pods(tenant.trial("l4"))["failure"]  # Parking goes on.


@pytest.mark.parametrize("sample", ["alpha", "beta"])
def test_the_pods_of_a_graph_in_either_version_are_tried_as_valid_pods(tenant, tmp_path, sample):
    Graph(tmp_path).use(sample)

    refusal = tenant.refusal(str(tmp_path / "team.yaml"), limit_ratio=1)

    assert refusal.startswith("The ResourceQuota share allows")


def test_a_tenant_is_refused_before_the_download_and_then_measures_with_the_documented_role(tenant, cluster):
    patch = {
        "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "lab"}},
        "spec": {"priorityClassName": "low", "serviceAccountName": "pods"},
    }
    tenant.write_stack(
        "team",
        recipe="l4",
        hardware={"gpuProduct": "NVIDIA-B200"},
        cluster={"kind": "existing", "namespace": "tenant", "podPatch": patch},
        download={"endpoint": HUB},
        benchmark=SMALL | {"workload": {"requests": 8, "inputTokens": 64, "outputTokens": 8}},
    )
    assert "Forbidden" in tenant.sh("kubectl get nodes", code=1).stderr
    earlier = len(cluster.hub_requests())

    assert "Set cluster.limitRatio" in tenant.failed_up()
    assert (tenant.names("jobs"), cluster.hub_requests()[earlier:]) == ([], [])

    tenant.sh("dynorig run team --keep --set cluster.limitRatio=2")
    pods = tenant.json("kubectl -n tenant get pods -l kueue.x-k8s.io/queue-name=lab -o json")["items"]
    assert len(pods) == len(tenant.names("pods")) >= 6
    assert {(pod["spec"]["priority"], pod["spec"]["serviceAccountName"]) for pod in pods} == {(-10, "pods")}
    assert "1 worker holds 1 GPU" in tenant.sh("dynorig status team").stdout

    tenant.sh("dynorig down team")
    assert tenant.results("team")[-1]["valid"]
    assert eventually(lambda: tenant.names("pods,jobs,deployments,pvc") == ["persistentvolumeclaim/cache"], 30)


def test_no_worker_starts_until_every_checkpoint_is_allowed_and_whole(newcomer, cluster):
    newcomer.configure(enabled=False)
    cluster.set_hub({DRAFT: HubRule(token=TOKEN)})
    earlier = len(cluster.hub_requests())
    refused = newcomer.failed_up()
    assert DRAFT in refused
    assert "no worker is running" in refused
    assert newcomer.outputs()["metrics"]["problems"] == ["The last update did not finish."]
    assert not [path for method, path in cluster.hub_requests()[earlier:] if method == "GET" and "safetensors" in path]

    cluster.set_hub({DRAFT: HubRule(token=TOKEN, claimed_bytes=10**15)})
    assert "The volume is too small: 2,000,000," in newcomer.failed_up(HF_TOKEN=TOKEN)

    cluster.set_hub({DRAFT: HubRule(token=TOKEN, corrupt_file="model-00002-of-00002.safetensors")})
    assert "model-00002-of-00002.safetensors" in newcomer.failed_up(HF_TOKEN=TOKEN + "\n")
    assert newcomer.names("dynamographdeployments") == []


def test_a_cache_that_is_closed_to_the_jobs_is_reported_by_path_and_user(newcomer, cluster):
    bound = f"kubectl -n {newcomer.namespace} get pvc cache -o jsonpath={{.spec.volumeName}}"
    hub = cluster.folder / "volumes" / eventually(lambda: newcomer.sh(bound).stdout, 30) / "hub"
    newcomer.configure(enabled=False)
    as_root = shlex.join(as_namespace_root(cluster.kubectl_bin.parent))
    newcomer.sh(f"{as_root} sh -c 'mkdir {hub} && chown 2000 {hub} && chmod 700 {hub}'")
    try:
        assert "cannot write to /model-cache/hub, which belongs to uid 2000 with mode 0700" in newcomer.failed_up()
    finally:
        newcomer.sh(f"{as_root} chown 0 {hub}")


def test_a_worker_that_cannot_serve_fails_the_up_and_says_that_gpus_are_held(team):
    team.configure(serving=fault("listed-but-failing"), enabled=False)

    output = team.failed_up()

    assert "is listed but does not serve" in output
    assert "GPU state: still on" in output
    assert "[dynorig:" not in output
    assert team.outputs()["endpoint"] == ""


def test_a_missing_image_is_found_before_any_worker_and_a_pod_that_no_node_takes_shows_the_reason(newcomer, team):
    """Each is tolerated for 45 s, so the two updates wait side by side."""
    newcomer.configure(serving={"image": "nvcr.io/nvidia/ai-dynamo/tensorrt-runtime:1.5.0"}, enabled=False)
    team.configure(serving={"env": {"NEEDS_A_NEW_POD": "yes"}}, enabled=False)

    with ThreadPoolExecutor() as pool:
        missing = pool.submit(newcomer.failed_up)
        # The taint must wait until the pod that tries the image has a node.
        eventually(lambda: missing.done() or "ImagePull" in team.sh(f"kubectl -n {newcomer.namespace} get pods").stdout)
        team.sh("kubectl taint nodes --all reserved=yes:NoSchedule")
        try:
            assert "untolerated taint" in team.failed_up()
        finally:
            team.sh("kubectl taint nodes --all reserved-")

    assert "cannot pull nvcr.io/nvidia/ai-dynamo/tensorrt-runtime:1.5.0" in missing.result()
    assert newcomer.names("dynamographdeployments") == []


@pytest.fixture
def slowly_loading(team):
    team.configure(serving={"env": {"DYNORIG_MOCK_LOAD_SECONDS": "20"}})


@pytest.mark.usefixtures("slowly_loading")
def test_a_slow_load_and_a_brief_outage_are_ridden_out_and_a_live_lock_is_respected(team, cluster):
    up = team.start(UP)
    up.until("(a worker: ")

    assert "is being updated by process" in team.sh("dynorig down team", code=1).stderr
    assert team.workers()
    cluster.interrupt_api(4)

    up.ends(0)
    assert team.outputs()["metrics"]["valid"]


@pytest.mark.usefixtures("slowly_loading")
def test_a_deleted_job_measures_nothing_again_and_any_failed_up_hides_the_earlier_metrics(team):
    if not team.outputs().get("metrics", {}).get("valid"):  # The test above leaves this deployment, measured.
        team.sh(UP)
    (before,) = team.outputs()["metrics"]["points"]
    team.sh("kubectl -n team delete job gemma4-31b-agg-b200-agentic-gemma4-31b-bench")
    team.sh(f"{UP} --refresh")
    assert team.outputs()["metrics"]["points"] == [before | {"reused": True}]

    team.configure(serving={"workers": 9})
    assert "9 workers x 1 GPU" in team.failed_up()
    assert (team.outputs()["metrics"]["valid"], team.outputs()["metrics"]["points"]) == (False, [])
    assert team.outputs()["ttftMsP50"] == ""


def test_answers_shorter_than_forced_fail_the_up_and_replace_the_earlier_metrics(team):
    team.configure(serving=fault("short-answers"))

    assert "cut short" in team.failed_up()

    result = team.results("team")[-1]
    assert (result["valid"], result["points"][0]["outputTokensPerSecond"]) == (False, None)
    assert "cut short" in team.outputs()["metrics"]["problems"][0]
    assert team.outputs()["bestLoad"] == ""


def test_ctrl_c_ends_a_wait_under_bare_pulumi(team):
    team.configure(serving=NEVER_LOADS)
    up = team.start(UP)
    up.until("(a worker: ")

    up.process.send_signal(signal.SIGINT)

    assert "Interrupted" in up.ends(255)
    assert team.outputs()["metrics"]["problems"] == ["The last update did not finish."]


def test_after_sigkill_down_clears_the_lock_and_names_a_finalizer_that_nothing_clears(team, cluster):
    team.configure(serving=NEVER_LOADS)
    run = team.start("dynorig run team")
    run.until("(a worker: ")
    run.process.kill()
    run.process.wait()
    assert eventually(lambda: not team.processes(), 30), team.processes()

    cluster.pause_operator()
    try:
        stuck = team.sh("dynorig down team", code=1).stderr
    finally:
        cluster.resume_operator()
    assert "Clearing the lock" in stuck
    assert "nvidia.com/finalizer" in stuck
    assert "The GPUs are released" in stuck
    assert eventually(lambda: not team.workers(), 30)
    team.sh("dynorig down team")


def test_a_run_waits_for_busy_gpus_and_if_it_is_killed_the_cluster_ends_the_workers_after_the_benchmark(team):
    resources = {"limits": {"nvidia.com/gpu": 8}}
    main = {"name": "main", "image": "python:3.10-slim", "command": ["sleep", "600"], "resources": resources}
    spec = {"containers": [main], "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
    neighbour = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "neighbour"}, "spec": spec}
    team.configure(cluster={"waitForCapacity": "10m"}, rerun="after-a-wait")
    team.sh(f"kubectl -n default create -f - <<< '{json.dumps(neighbour)}'")
    try:
        run = team.start("dynorig run team --out left --set deadline=9h")
        run.until("waits for capacity")
        assert "Insufficient nvidia.com/gpu" in run.output
        assert "no GPU is held yet" in team.sh("dynorig status team").stdout
        rights = "kubectl -n team auth can-i --as system:serviceaccount:team:gemma4-31b-agg-b200-agentic-guard"
        team.sh(f"{rights} delete dynamographdeployments.nvidia.com/other", code=1)
        freed = datetime.now(UTC).replace(microsecond=0)
    finally:
        team.sh("kubectl -n default delete pod neighbour")
    run.until("has capacity")
    assert "The deadline ends them at" in team.sh("dynorig status team").stdout
    assert run.process.poll() is None

    run.process.kill()
    run.process.wait()

    assert eventually(lambda: time.sleep(1) or not team.workers(), 120)
    ended = datetime.now(UTC)
    assert "because the command was gone" in team.sh("dynorig status team").stdout
    team.sh("dynorig down team")
    result = json.loads((team.folder / "left/result.json").read_text())
    assert (result["valid"], result["timeline"]["gpusReleased"]) == (True, True)
    assert 0 < result["timeline"]["gpuHeldSeconds"] < (ended - freed).total_seconds()
    assert not team.names("leases,deployments,roles")


def test_ctrl_c_under_run_tears_down_and_the_existing_claim_stays(team):
    write_trace(team.folder / "long.jsonl", 200, output_tokens=400)
    team.configure(workload={"kind": "trace", "source": "long.jsonl"})
    # A command that an earlier test killed while it read the state leaves its folder, but never a file in it.
    earlier = set(team.home.glob("dynorig-pulumi-*"))
    assert not list(team.home.glob("dynorig-pulumi-*/*"))
    run = team.start("dynorig run team --out stopped")
    run.until("Measuring concurrency")

    run.process.send_signal(signal.SIGINT)

    output = run.ends(130)
    assert json.loads((team.folder / "stopped/result.json").read_text())["problems"] == [INTERRUPTED]
    assert set(team.home.glob("dynorig-pulumi-*")) <= earlier
    assert "no GPU is on" in output
    assert "Traceback" not in output
    assert eventually(lambda: not team.names("all,dynamographdeployments,secrets"), 30)
    assert team.names("persistentvolumeclaims") == ["persistentvolumeclaim/cache"]
    assert not team.json("pulumi stack export -s team")["deployment"].get("pending_operations")


def test_a_deleted_benchmark_pod_fails_the_run_and_a_broken_config_and_result_do_not_stop_its_teardown(team):
    write_trace(team.folder / "long.jsonl", 200, output_tokens=400)
    team.configure(workload={"kind": "trace", "source": "long.jsonl"})
    run = team.start("dynorig run team --keep --out deleted")
    run.until("Measuring concurrency")
    (pod,) = [name for name in team.names("pods") if "-bench-" in name]
    assert f"[{pod.removeprefix('pod/')}] Measuring concurrency" in team.sh("dynorig logs team --pod bench").stdout

    team.sh(f"kubectl -n team delete {pod} --wait=false")

    assert "Traceback" not in run.ends(1)
    result, stack_file = team.folder / "deleted/result.json", team.folder / "stacks/Pulumi.team.yaml"
    assert not json.loads(result.read_text())["valid"]
    result.write_text('{"format": 1, "sta')
    config = stack_file.read_text()
    try:
        stack_file.write_text(f"<<<<<<< HEAD\n{config}")
        status = team.sh("dynorig status team")
        assert "1 worker holds 1 GPU since" in status.stdout
        assert "works from its state" in status.stderr
        team.sh("dynorig park team")
        assert eventually(lambda: not team.workers(), 30)
        stack_file.unlink()
        team.sh("dynorig down team")
    finally:
        stack_file.write_text(config)
    assert not json.loads(result.read_text())["valid"]
    assert not team.json("pulumi stack export -s team")["deployment"].get("resources")


def test_a_worker_killed_during_the_replay_fails_the_run_keeps_the_records_and_tears_down(team):
    write_trace(team.folder / "long.jsonl", 200, output_tokens=400)
    team.configure(serving={"workers": 2}, workload={"kind": "trace", "source": "long.jsonl"})
    run = team.start("dynorig run team --out killed")
    run.until("Measuring concurrency")

    killed, _ = workers = team.workers()
    team.sh(f"sleep 4; kubectl -n team delete {killed} --force --grace-period=0")

    output = run.ends(1)
    result = json.loads((team.folder / "killed/result.json").read_text())
    (point,) = result["points"]
    assert (result["valid"], point["valid"], point["outputTokensPerSecond"]) == (False, False, None)
    assert f"200 planned, {point['requests']['complete']} complete" in output
    assert (team.folder / "killed" / point["folder"] / "profile_export.jsonl").exists()
    assert team.workers() == []
    assert "GPUs are on" not in output
    for pod in workers:
        logs = (team.folder / "killed/logs").glob(f"{pod.removeprefix('pod/')}.*.log")
        assert any(log.read_text() for log in logs), output
    assert f"The pods' logs are in {team.folder / 'killed/logs'}" in output
    assert "Traceback" not in output


def test_from_a_wheel_in_an_empty_folder_init_gives_a_stack_that_run_and_bare_pulumi_share(newcomer):
    newcomer.leave_the_clone()
    graph = (ROOT / "docs/example-graph.yaml").read_text().replace("replicas: 2", "replicas: 1")
    (newcomer.folder / "graph.yaml").write_text(graph.replace("NVIDIA-L4", "NVIDIA-B200"))
    newcomer.sh("dynorig init mine --manifest graph.yaml")
    newcomer.write_stack(
        "mine",
        recipe="recipes/mine.yaml",
        cluster={"kind": "existing"},
        storage={"sizeGi": 100},
        download={"endpoint": HUB},
        benchmark=SMALL | {"workload": {"requests": 4, "inputTokens": 64, "outputTokens": 8}},
    )

    newcomer.sh("dynorig run mine --keep --set benchmark.concurrency=2")
    refusal = newcomer.sh("dynorig run mine --set cluster.storageClass=other", code=2).stderr
    newcomer.sh("pulumi up -s mine --yes --skip-preview")
    newcomer.sh("dynorig down mine")

    assert "cluster.storageClass: is 'other', but the stack was deployed with null" in refusal
    points = [point for result in newcomer.results("mine") for point in result["points"]]
    assert [(point["concurrency"], point["valid"]) for point in points] == [(2, True), (4, True)]
