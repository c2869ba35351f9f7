"""What a preview says of a change, with the program declared in this process."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig.config.load import load_plan
from dynorig.config.stack_file import read_stack
from dynorig.diffs import Field, differences
from dynorig.offline.mocks import declare
from dynorig.offline.provider import difference
from dynorig.preview.changes import Change, effects
from dynorig.preview.comparison import Base, PreviewOutcome
from dynorig.preview.markdown import LIMIT, render
from dynorig.preview.side import Revision
from dynorig.program.stack import deploy
from tests.e2e.harness import ROOT

COMPONENTS = {"server": "ModelServer", "download": "ModelDownload", "storage": "SharedStorage", "gpus": "GpuPool"}


def declared(*sets):
    plan = load_plan("b200", sets=sets, cwd=ROOT)
    found = declare(lambda: deploy(plan, results=Path("results")), "b200", {"aws:region": "us-east-2"})
    return {(each.type, each.name): each.inputs for each in found if each.name.partition("-")[0] in COMPONENTS}


@pytest.fixture(scope="module")
def base():
    return declared()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("serving.engineConfig.max_num_tokens=8192", ["workers restart"]),
        ("serving.router=round-robin", ["the frontend restarts"]),
        ("serving.workers=4", ["workers go from 8 to 4"]),
        ("serving.revision=v2", ["the model downloads again", "workers restart"]),
        ("download.timeoutMinutes=30", ["the cached model is checked against Hugging Face"]),
        ("cluster.purchase=spot", ["GPU nodes are replaced", "workers restart"]),
        ("parked=true", ["GPU nodes stop", "workers stop"]),
    ],
)
def test_a_setting_is_told_by_what_it_costs(base, setting, said):
    head, found = declared(setting), []
    for (type_, name), old in base.items():
        new = head.get((type_, name), {})
        if (changed := difference(type_, old, new)).paths:
            operation = "delete" if not new else "replace" if changed.replacing else "update"
            found.append(Change(operation, COMPONENTS[name.partition("-")[0]], type_.split(":")[-1], name, old, new))

    assert effects(found) == said


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (("replace", "kubernetes", "Provider"), ["the stack moves to another cluster"]),
        (("update", "kubernetes", "Provider"), []),
        (("update", "EksCluster", "Cluster"), []),
        (("delete", "EksCluster", "Cluster"), ["the cluster is deleted"]),
        (("replace", "SharedStorage", "PersistentVolumeClaim"), ["the PVC is replaced", "the model cache is lost"]),
    ],
)
def test_losing_a_cluster_or_a_pvc_is_named(change, said):
    assert effects([Change(*change, "name", {}, {})]) == said


def test_fields_are_found_inside_json_and_named_lists():
    old = {"env": [{"name": "A", "value": "1"}, {"name": "ORDER", "value": '{"n": 1, "on": true}'}]}
    new = {"env": [{"name": "ORDER", "value": '{"n": 1, "on": 1}'}]}

    assert list(differences(old, new)) == [
        Field("env[A]", {"name": "A", "value": "1"}, None),
        Field("env[ORDER].value.on", True, 1),
    ]


def rendered(settings, found=()):
    revision = Revision(root=ROOT, in_project=True, file=read_stack("b200", ROOT))
    return render(PreviewOutcome(revision, Base("0" * 40, revision, settings=settings), list(found)))


@given(st.text("`<>@[]|*\n\r x", min_size=1).filter(lambda text: text.count("\n") < 2))
def test_a_users_text_stays_inside_one_code_span(text):
    shown = rendered([Field("serving.env.A", None, text)]).splitlines()[-1].removeprefix("- `serving.env.A`: unset → ")
    fence = shown[: len(shown) - len(shown.lstrip("`"))]

    assert fence
    assert shown.endswith(fence)
    assert fence not in shown[len(fence) : -len(fence)]


def test_a_huge_change_still_fits_in_a_comment():
    text = rendered([], [Change("update", "Mine", "Thing", f"n{n}", {"a": 1}, {"a": 2}) for n in range(2000)])

    assert len(text) <= LIMIT
    assert text.endswith("prints the whole plan.")
