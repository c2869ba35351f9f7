"""The files that `dynorig run team` and `dynorig tune search` left in the project of 2441231, on the sandbox."""

import yaml

from dynorig.checks.findings import check
from dynorig.config.load import load_plan
from dynorig.tune.trials import read_tuning
from dynorig_perf import store
from tests.upgrade.releases import RELEASED, lost, stored, stored_text

RELEASE = "2441231"


def test_a_result_with_probes_and_accuracy_opens_whole():
    result = store.load(RELEASED / RELEASE / "result.json")

    assert lost(stored(RELEASE, "result.json"), result.model_dump(mode="json")) == set()
    assert ([probe.name for probe in result.probes], result.accuracy.total) == (["chat", "json"], 4)


def test_a_search_opens_whole():
    tuning = read_tuning(RELEASED / RELEASE)

    assert lost(stored(RELEASE, "tune.json"), tuning.model_dump(mode="json")) == set()
    assert {trial.status for trial in tuning.trials} == {"measured", "rejected"}


def test_the_best_recipe_of_a_search_keeps_every_setting_and_passes_the_checks():
    plan = load_plan("best.yaml", cwd=RELEASED / RELEASE)

    changed = lost(yaml.safe_load(stored_text(RELEASE, "best.yaml")), plan.model_dump(mode="json"))
    assert changed == set(plan.sandbox_overrides) == {"benchmark.workload.outputTokens"}
    assert plan.serving.engine_config["max_batch_size"] == 4
    assert [str(found) for found in check(plan).problems if not found.warning] == []
