"""A search on an EKS stack: the real engine on mock providers, and moto for AWS. No Kubernetes API answers."""

import json

from dynorig.lifecycle.interrupts import Interrupts
from dynorig.tune import predict, tuner
from dynorig.tune.prepare import prepare
from dynorig.tune.variants import expand
from dynorig_perf.result import Result
from tests.e2e.harness import write_trace
from tests.infra.lifecycle.fakes import Lines

COUNTS = {"planned": 8, "complete": 8, "tooLong": 0, "failed": 0, "cutShort": 0}
POINT = {"concurrency": 2, "valid": True, "outputTokensPerSecond": 100, "requests": COUNTS}


def test_a_search_creates_and_releases_one_pool_though_its_files_are_edited(cloud, project_on_mocks, monkeypatch):
    project, progress, sizes = project_on_mocks, Lines(), []
    monkeypatch.chdir(project.folder)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    write_trace(project.folder / "trace.jsonl", 8)
    recipe, stack_file = project.folder / "mine.yaml", project.folder / "stacks/Pulumi.b200.yaml"
    recipe.write_text("extends: b200")
    stack_file.write_text("config: {dynorig:recipe: mine.yaml, aws:region: us-east-2}\n")
    regions = []

    def collect(api, collection):
        if not sizes:
            cloud.cluster()  # The mock providers create nothing in moto.
            cloud.node()
        sizes.append(cloud.pool_size())
        resources = project.json("pulumi stack export -s b200")["deployment"]["resources"]
        regions.extend(each["inputs"]["region"] for each in resources if each["type"] == "pulumi:providers:aws")
        recipe.write_text("{extends: b200, serving: {revision: v2}}")
        stack_file.write_text(stack_file.read_text().replace("us-east-2", "us-west-2") + "<<<<<<<" * (len(sizes) - 1))
        return Result(stack="b200", run_id=str(len(sizes)), simulated=True, valid=True, points=[POINT])

    monkeypatch.setattr("dynorig.lifecycle.teardown.collect", collect)
    monkeypatch.setattr("dynorig.lifecycle.teardown.release_workers", lambda *_, **__: progress("The workers ended."))
    monkeypatch.setattr("dynorig.lifecycle.teardown.KubeApi", lambda *_, **__: None)
    monkeypatch.setattr(predict, "predict", lambda plans, _: [None] * len(plans))
    sets, out = ["benchmark.workload.source=trace.jsonl", "benchmark.concurrency=2"], project.folder / "out"
    out.mkdir()
    space = expand("b200", sets=sets, vary=["serving.kvEvents=[false,true]"])
    prepared = prepare(space, out, progress, side_by_side=False)

    tuner.tune(prepared, out, progress, Interrupts())

    trials = json.loads((out / "tune.json").read_text())["trials"]
    assert [trial["status"] for trial in trials] == ["measured"] * 2, "\n".join(progress)
    pool = ["Setting up the GPU pool", "Removing the GPU pool"]
    assert [line for line in progress if line in pool] == pool, "\n".join(progress)
    assert progress.count("Downloading the model") == 1
    assert sum(line.startswith("Scaling the GPU pool") for line in progress) == 1
    assert regions == ["us-east-2"] * 2
    assert (sizes, progress.count("The workers ended.")) == ([1, 1], 2)
