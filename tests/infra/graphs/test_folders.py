"""Every folder of weights that a worker loads has a source that the user stated."""

import json
from types import SimpleNamespace

import pytest
import yaml

from dynorig.checks.rules.model import download_limits
from dynorig.scaffold.draft import write
from dynorig.scaffold.from_manifest import from_manifest
from dynorig_perf.errors import RunError
from dynorig_perf.job import download
from tests.infra.graphs.test_one_path import with_flags

MODEL = "--model=lab/tiny"
DRAFT = '"model": "lab/tiny-draft"'
IN_FOLDERS = [
    with_flags("--served-model-name=lab/Tiny-0.6B"),
    (MODEL, "--model=/cache/tuned/Tiny-0.6B"),
    (DRAFT, '"model": "/cache/team/draft"'),
]


def folders(**sources):
    names = {"model": "tuned/Tiny-0.6B", "draft": "team/draft", "other": "cache/team/draft", "tokenizer": "words"}
    return f"serving.folders={json.dumps({names[key]: source for key, source in sources.items()})}"


def downloads(graph, *sets):
    assert graph.said(*sets) == ""
    return [(each.repository, each.folder) for each in graph.plan("team.yaml", *sets).deployment.checkpoints]


def test_each_folder_is_asked_for_and_none_is_guessed_from_its_name(graph):
    said = graph.use("beta", *IN_FOLDERS).said().split("\n")

    assert [line.partition(", which")[0] for line in said] == [
        "serving.folders: names no source for tuned/Tiny-0.6B",
        "serving.folders: names no source for team/draft",
    ]
    assert graph.checked()["deployment"]["checkpoints"] == []


def test_each_folder_is_filled_with_its_repository(graph):
    expected = [("lab/tuned", "tuned/Tiny-0.6B"), ("lab/draft", "team/draft")]
    graph.use("beta", *IN_FOLDERS)

    assert downloads(graph, folders(model="lab/tuned", draft="lab/draft")) == expected
    assert downloads(graph, folders(draft="lab/draft"), "serving.model=lab/tuned") == expected


def test_a_folder_that_exists_is_not_downloaded_and_gives_the_tokenizer(graph):
    stated = folders(model="existing", draft="existing")

    deployment = graph.use("beta", *IN_FOLDERS).plan("team.yaml", stated).deployment

    assert (deployment.checkpoints, deployment.model_folders) == ((), ("tuned/Tiny-0.6B", "team/draft"))
    assert deployment.tokenizer.endswith("/tuned/Tiny-0.6B")
    assert "serving.folders: expects tuned/Tiny-0.6B and team/draft" in graph.said(stated, warning=True)


def test_the_download_checks_the_context_against_the_model_and_not_a_drafts_folder(graph, monkeypatch):
    plan = graph.use("beta", IN_FOLDERS[-1]).plan("team.yaml", folders(draft="existing"))
    monkeypatch.setattr(download, "folder_weight_bytes", lambda folder: 1)
    monkeypatch.setattr(download, "read_config", lambda path: {"max_position_embeddings": 512})
    monkeypatch.setattr(download, "fetch_config", lambda *_: {"max_position_embeddings": 2048})
    listing = SimpleNamespace(repository="lab/tiny", files=[])

    with pytest.raises(RunError, match="of lab/tiny allows 2,048"):
        download._check_model([listing], list(plan.deployment.model_folders), download_limits(plan).model_dump())


def test_a_tokenizers_folder_needs_a_source_too(graph):
    graph.use("beta", with_flags("--tokenizer=/cache/words"))

    assert "names no source for words" in graph.said()
    assert downloads(graph, folders(tokenizer="lab/tiny"))[-1] == ("lab/tiny", "words")


def test_a_folder_of_the_hub_cache_states_its_own_source(graph):
    graph.use("beta", (DRAFT, f'"model": "/cache/hub/models--lab--draft/snapshots/{"a" * 40}"'))

    assert downloads(graph) == [("lab/tiny", None), ("lab/draft", None)]


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        ([folders(model="a/b", draft="a/c", other="a/c")], "names cache/team/draft, which is not"),
        ([folders(model="a/b", draft="a/c"), "serving.model=a/d"], "serving.model: is a/d, but serving.folders"),
        ([folders(model="tuned", draft="a/c")], "owner/name or existing"),
        (['serving.folders={"../up": a/b}'], "with no leading slash or .."),
    ],
)
def test_a_source_that_cannot_be_meant_is_rejected(graph, sets, words):
    assert words in graph.use("beta", *IN_FOLDERS).said(*sets)


def test_a_recipes_draft_folder_follows_the_same_rule(graph):
    draft = "serving.engineConfig.speculative_config.speculative_model_dir=/model-cache/team/draft"

    assert "names no source for team/draft" in str(graph.review("b200", draft).findings.problems)
    assert graph.plan("b200", draft, folders(draft="lab/draft")).deployment.checkpoints[1].folder == "team/draft"


def test_init_proposes_sources_that_hold_only_once_they_are_uncommented(graph):
    graph.use("beta", *IN_FOLDERS)

    write(graph.root, "mine", from_manifest(graph.root, graph.root / "deploy.yaml", None))

    text = (graph.root / "recipes/mine.yaml").read_text()
    assert "folders" not in yaml.safe_load(text)["serving"]
    proposed = yaml.safe_load(text.replace("  # ", "  "))["serving"]["folders"]
    assert proposed == {"tuned/Tiny-0.6B": "lab/Tiny-0.6B", "team/draft": "team/draft"}
