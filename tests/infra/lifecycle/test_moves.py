"""A run that forgets an earlier `--set` must not replace the cluster or the PVC."""

import json
from dataclasses import replace

import pytest

from dynorig.clusters.moves import refuse_move
from dynorig.config.load import load_plan
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.rounds import RunRequest
from dynorig.lifecycle.runner import running
from dynorig_perf.errors import InputError
from tests.upgrade.releases import stored

EXISTING = ["cluster.kind=existing"]
SHARED = [*EXISTING, "cluster.namespace=team"]


def state(plan, *, with_volume=True):
    def resource(type_, name, **inputs):
        return {"urn": f"{type_}::{name}", "id": "id", "type": type_, "inputs": inputs}

    cluster = plan.cluster
    if cluster.kind == "eks":
        provider = resource("pulumi:providers:aws", "default", region=plan.region)
        own = resource("aws:ec2/vpc:Vpc", "vpc", tags={"dynorig:cluster": cluster.name or "dynorig-b200"})
    else:
        provider = resource("pulumi:providers:kubernetes", "cluster", context=cluster.context or "home")
        own = resource(
            "kubernetes:core/v1:PersistentVolumeClaim",
            "storage-claim",
            metadata={"name": plan.object_name("shared-model-cache"), "namespace": plan.namespace},
            spec={"accessModes": [cluster.access_mode], "storageClassName": cluster.storage_class},
        )
    of_a_failed_update = provider | {"id": "other", "inputs": {"context": "other", "region": "eu-north-1"}}
    return {"resources": [of_a_failed_update, provider, *[own | {"provider": f"{provider['urn']}::id"}] * with_volume]}


@pytest.fixture
def run_again(world, tmp_path, monkeypatch):
    kubeconfig = {
        "current-context": "home",
        "contexts": [{"name": "home", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("AWS_REGION", "us-east-2")

    def run(before, after, **options):
        deployed, wanted = (load_plan("b200", sets=sets, cwd=tmp_path) for sets in (before, after))
        world.export = lambda: state(deployed, **options)
        world.stack.ref = replace(world.ref, plan=wanted)
        with running(world.stack, Interrupts(), keep=True) as runner:
            runner.measure([RunRequest(wanted)], last=True)

    return run


@pytest.mark.parametrize(
    ("base", "setting", "values"),
    [
        ([], "cluster.name=mine", "'dynorig-b200'.*'mine'"),
        ([], "aws:region=us-west-2", "'us-east-2'.*'us-west-2'"),
        ([], "cluster.kind=existing", "'eks'.*'existing'"),
        (EXISTING, "cluster.namespace=team", "null.*'team'"),
        (SHARED, "cluster.namespace=lab", "'team'.*'lab'"),
        (EXISTING, "cluster.context=lab", "'home'.*'lab'"),
        (EXISTING, "cluster.storageClass=nfs", "null.*'nfs'"),
        (EXISTING, "cluster.accessMode=ReadWriteOnce", "'ReadWriteMany'.*'ReadWriteOnce'"),
        (SHARED, "serving.name=mine", "'.+'.*'mine'"),
    ],
)
def test_a_forgotten_setting_is_refused_with_both_values_and_nothing_is_torn_down(
    world, run_again, base, setting, values
):
    with pytest.raises(InputError, match=f"^{setting.partition('=')[0]}: is {values}.*`dynorig down b200` first"):
        run_again([*base, setting], base)

    assert world.calls == []


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (["cluster.name=dynorig-b200", "serving.name=mine", "deadline=1h"], [], {}),
        ([*EXISTING, "cluster.context=home", "serving.name=mine"], EXISTING, {}),
        (SHARED, EXISTING, {"with_volume": False}),
    ],
)
def test_a_change_that_loses_nothing_is_deployed(world, run_again, before, after, options):
    run_again(before, after, **options)

    assert world.calls == ["up", "up ended"]


@pytest.mark.parametrize(("release", "stack"), [("f459c88", "sandbox"), ("2441231", "split")])
def test_a_released_state_guards_its_pvc(tmp_path, release, stack):
    resources = stored(release, f"{stack}-state.json.gz")["deployment"]["resources"]

    def deploy(*sets):
        refuse_move(resources, load_plan("b200", sets=["cluster.kind=sandbox", *sets], cwd=tmp_path), down="down")

    deploy()
    for setting in (["cluster.storageClass=nfs"], ["cluster.namespace=team", "cluster.claim=cache"], EXISTING):
        with pytest.raises(InputError, match=f"{setting[-1].partition('=')[0]}: is .*would replace its cluster or PVC"):
            deploy(*setting)
