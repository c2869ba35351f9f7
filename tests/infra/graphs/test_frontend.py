"""A recipe's `serving.frontend`."""

from pathlib import Path

import pytest

from dynorig.config.load import load_plan
from dynorig.offline.mocks import manifests
from dynorig.preview.changes import Change, effects
from dynorig.program.stack import deploy
from dynorig.sandbox.operator import objects, versions
from dynorig.tune.replay_inputs import UnpredictableError, replay_arguments, trace_of
from dynorig_components.deployment.components import components_of
from dynorig_components.specs.deployment import GRAPH

EXISTING = "cluster={kind: existing}"
SETTINGS = "serving.frontend={replicas: 3, args: [--router-replica-sync], env: {DYN_LOG: debug}}"


def graph_of(*sets):
    plan = load_plan("b200", sets=[EXISTING, *sets])
    declared = manifests(lambda: deploy(plan, results=Path("results")), "b200", {})
    return next(each for each in declared if each["kind"] == GRAPH)


@pytest.mark.slow
def test_the_settings_reach_the_frontend_and_restart_no_worker():
    old, new = graph_of(), graph_of(SETTINGS)

    (_, old_workers), (frontend, new_workers) = components_of(old), components_of(new)
    assert (frontend.replicas, frontend.main["args"][-1]) == (3, "--router-replica-sync")
    assert frontend.env["DYN_LOG"]["value"] == "debug"
    assert new_workers.fields == old_workers.fields
    assert len({objects.worker_hash(versions.components(each["spec"])) for each in (old, new)}) == 1
    assert effects([Change("update", "ModelServer", GRAPH, "server-graph", old, new)]) == ["the frontend restarts"]


@pytest.mark.parametrize(
    ("stack", "setting", "words", "warning"),
    [
        ("b200", "args=[--router-mode, random]", "Set serving.router instead", False),
        ("b200", "args=[--http-port=9000]", "--http-port, which cannot be set", False),
        ("b200", "env.DYN_NAMESPACE=other", "would not find the workers", False),
        ("b200", "env.HF_HOME=/tmp", "would hide the downloaded model", False),
        ("b200", "env.MY_API_KEY=made-up-0123456789", "holds a credential", False),
        ("b200", "args=[--router-temprature=1]", "Did you mean --router-temperature?", False),
        ("b200", "args=['--router-temperature 1']", "as one item", False),
        ("b200", "args=[kv]", "not a flag", False),
        ("b200", "args=[--from-a-later-release]", "Check that the image's version", True),
        ("b200", "replicas=2", "--router-replica-sync", True),
        ("b200", "replicas=0", "0 is not allowed", False),
        ("cpu", "replicas=2", "only Dynamo has a frontend", False),
    ],
)
def test_a_setting_that_would_fail_or_mislead_is_reported_by_key(graph, stack, setting, words, warning):
    problems = graph.review(stack, f"serving.frontend.{setting}").findings.problems

    (found,) = (each for each in problems if each.key.startswith("serving.frontend"))
    assert (words in str(found), found.warning) == (True, warning), found


def router(*sets):
    plan = load_plan("b200", sets=sets)
    return replay_arguments(plan, trace_of(load_plan("l4").benchmark.workload), 0)["router_config"]


def test_a_prediction_takes_the_routers_flags_and_variables():
    args = "serving.frontend.args=[--no-router-kv-events, --router-temperature, '0.5']"
    env = "serving.frontend.env={DYN_ROUTER_TEMPERATURE: '2', DYN_ROUTER_KV_OVERLAP_SCORE_CREDIT: '0.25'}"

    assert router() == router(SETTINGS) == {"overlap_score_credit": 0}
    assert router(args, env) == {"overlap_score_credit": 0.25, "router_temperature": 0.5}


def test_routers_that_do_not_share_their_load_are_not_predicted_as_one():
    with pytest.raises(UnpredictableError, match="several kv routers"):
        router("serving.frontend.replicas=2")
