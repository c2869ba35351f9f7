import pulumi
import pulumi_kubernetes as k8s
import pytest

from dynorig.offline.answers import STEP, UNKNOWN, checked, outputs, step_outputs
from dynorig.offline.mocks import manifests
from dynorig.offline.provider import difference
from dynorig_perf.errors import RunError

JOB = "kubernetes:batch/v1:Job"
NAMED = {"metadata": {"name": "a"}}


@pytest.mark.parametrize(
    ("type_", "old", "new", "path", "replaces"),
    [
        (JOB, {"spec": {"template": {"x": [1]}}}, {"spec": {"template": {"x": [2]}}}, "spec.template.x", True),
        (JOB, {"spec": {"backoffLimit": 1}}, {"spec": {"backoffLimit": 2}}, "spec.backoffLimit", False),
        (JOB, {"spec": {"template": {}}}, {"spec": UNKNOWN}, "spec", True),
        ("kubernetes:core/v1:ConfigMap", {"data": {"a.py": "1"}}, {"data": {"a.py": "2"}}, 'data["a.py"]', True),
        ("kubernetes:core/v1:Secret", {"stringData": {}}, {"stringData": {"T": "2"}}, "stringData.T", True),
        ("kubernetes:apps/v1:Deployment", {"spec": {"template": 1}}, {"spec": {"template": 2}}, "spec.template", False),
        ("kubernetes:nvidia.com/v1beta1:Graph", NAMED, {"metadata": {"name": "b"}}, "metadata.name", True),
        ("aws:eks/nodeGroup:NodeGroup", {"subnetIds": ["a"]}, {"subnetIds": ["a", "b"]}, "subnetIds", True),
        ("aws:scheduler/schedule:Schedule", {"startDate": "1"}, {"startDate": "2"}, "startDate", False),
        (STEP, {"key": "a", "args": 1}, {"key": "b", "args": 2}, "key", True),
    ],
)
def test_a_change_replaces_where_the_real_provider_replaces(type_, old, new, path, replaces):
    found = difference(type_, old, new)

    assert (list(found.paths), bool(found.replacing)) == ([path], replaces)


def test_a_step_runs_again_for_its_key_alone():
    assert difference(STEP, {"key": "a", "args": 1}, {"key": "a", "args": 2}).paths == {}


def test_a_step_with_no_mock_result_is_an_error():
    with pytest.raises(RunError, match="no result for the step mine:await_tea"):
        step_outputs({"action": "mine:await_tea"}, None)


def test_only_an_object_with_a_fixed_name_is_deleted_before_it_is_replaced():
    unnamed = checked(JOB, "job", {}, {}, "seed")

    def delete_first(inputs):
        return difference(JOB, {**inputs, "spec": {"template": 1}}, {**inputs, "spec": {"template": 2}}).delete_first

    assert checked(JOB, "job", {}, unnamed, "another seed") == unnamed
    assert (delete_first(NAMED), delete_first(unnamed)) == (True, False)


def test_a_uid_lasts_as_long_as_its_object_and_is_unknown_before():
    def uid(id_, **more):
        return outputs(JOB, "job", {**NAMED, **more}, id_)["metadata"]["uid"]

    assert uid("1") == uid("1", spec={}) != uid("2")
    assert uid(None) == UNKNOWN


def test_manifests_come_in_creation_order_with_integers_and_without_secrets():
    def program():
        secret = k8s.core.v1.Secret("s", string_data={"TOKEN": pulumi.Config().require_secret("token")})
        first = k8s.core.v1.Service("a", spec={"ports": [{"port": 80}]}, opts=pulumi.ResourceOptions(depends_on=secret))
        k8s.core.v1.ConfigMap("b", data={"service": first.metadata.name})

    secret, service, config_map = found = manifests(program, "test", {"dynorig:token": "hf_marker"})

    assert secret["stringData"] == {"TOKEN": "[secret]"}
    assert repr(service["spec"]) == "{'ports': [{'port': 80}]}"
    assert config_map["data"] == {"service": service["metadata"]["name"]}
    assert manifests(program, "test", {"dynorig:token": "hf_marker"}) == found


def test_a_programs_error_reaches_the_caller():
    def program():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        manifests(program, "test", {})
