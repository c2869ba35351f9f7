"""`dynorig export`, and its download script against the mock hub."""

import json
import os
import re
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
import yaml
from huggingface_hub import snapshot_download

from dynorig.config.load import load_settings
from dynorig.config.recipes import bundled_names
from dynorig.config.sandbox_layer import HUB
from dynorig.export.folder import export_stack
from dynorig.sandbox.hub.repositories import Repositories
from dynorig_components.deployment.components import components_of, maps_in, references
from dynorig_components.manifests.pods import hub_folder
from dynorig_perf import store
from dynorig_perf.errors import InputError, RunError
from dynorig_perf.result import Provenance, Result
from tests.faults.hub import FaultyHub, HubRule
from tests.infra.graphs.conftest import Graph

MODEL, DRAFT = "nvidia/Gemma-4-31B-IT-NVFP4", "google/gemma-4-31B-it-assistant"
SMALL, GGUF = "Qwen/Qwen3-0.6B", "bartowski/SmolLM2-135M-Instruct-GGUF"
SANDBOX_COMMIT = "5" * 40
OF_A_BENCHMARK = (
    r"pulumi|dynorig\.io|dynorig_|aiperf|postStart|hostPath|Recreate|terminationGrace|periodSeconds: 1\b|enable-grove"
    r"|DYN_HEALTH_CHECK|ERROR_PEEK|HEALTH_ENDPOINT_GENERATION|volumeName"
)


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    repositories = Repositories(tmp_path, ["SmolLM2-135M-Instruct-Q4_K_M.gguf"], {})
    with FaultyHub(("127.0.0.1", 0), repositories) as hub:
        hub.url, hub.repositories = f"http://127.0.0.1:{hub.server_address[1]}", repositories
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class Exporter(Graph):
    def export(self, stack, *sets):
        """Returns the objects by kind."""
        settings = load_settings(stack, sets=[self.endpoint, *sets], cwd=self.root)
        top = export_stack(settings, stack, self.root / "out", lambda *_: SANDBOX_COMMIT, print)
        self.top = " ".join(top.replace("\n#", "").split())
        files = [file.read_text() for file in sorted(self.root.glob("out/*.yaml"))]
        self.text = "".join(files)
        return {each["kind"]: each for text in files for each in yaml.safe_load_all(text)}

    def result(self, folder, commit, *sets, stack="b200", valid=True, images=()):
        config = self.plan(stack, self.endpoint, *sets).model_dump(mode="json")
        provenance = Provenance(config=config, models={MODEL: commit}, images=dict(images))
        run = Result(stack=stack, run_id=Path(folder).name, simulated=False, valid=valid, provenance=provenance)
        store.save(run, self.root / folder)


@pytest.fixture
def project(tmp_path, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    project = Exporter(tmp_path / "project")
    project.endpoint = f"download.endpoint={hub.url}"
    monkeypatch.chdir(project.root)
    return project


def test_a_folder_for_the_sandbox_pins_the_commit_of_its_mock_hub(project):
    project.export("l4", f"download.endpoint={HUB}")

    assert f"--revision={SANDBOX_COMMIT}" in project.text


def variables(objects):
    return {
        each["name"]: each
        for each in maps_in(list(objects.values()))
        if "value" in each or "valueFrom" in each
        if "name" in each
    }


@pytest.mark.parametrize("recipe", bundled_names())
def test_every_recipe_exports_in_under_300_lines_with_nothing_of_the_benchmark(project, recipe):
    objects = project.export(recipe)

    server = objects.get("DynamoGraphDeployment") or objects["Deployment"]
    assert set(objects) - {"ConfigMap", "Service"} == {"Kustomization", "PersistentVolumeClaim", "Job", server["kind"]}
    assert project.text.count("\n") < 300
    assert re.findall(OF_A_BENCHMARK, project.text, re.IGNORECASE) == []
    for worker in (each for each in components_of(server) if each.is_worker):
        measured = project.plan(recipe).deployment.groups[0].pod["containers"][0]
        args, measured_args = (re.sub("/[0-9a-f]{40}", "/main", str(each["args"])) for each in (worker.main, measured))
        assert (worker.main["image"], args) == (measured["image"], measured_args)
    for component in components_of(server):
        assert [each["name"] for each in component.pod["initContainers"]] == ["wait-for-download"]
    assert project.top.count("hf-token-secret") == 1


def test_a_plain_server_gets_a_service_and_not_the_tokenizer_of_aiperf(project):
    objects = project.export("cpu", "cluster.namespace=lab", "cluster.claim=models")

    spec = objects["Deployment"]["spec"]
    assert (
        objects["Service"]["spec"]["selector"]
        == spec["selector"]["matchLabels"]
        == spec["template"]["metadata"]["labels"]
    )
    assert (objects["Kustomization"]["namespace"], "PersistentVolumeClaim" in objects) == ("lab", False)
    assert "The PersistentVolumeClaim models." in project.top
    assert "HuggingFaceTB" not in project.text


def test_prefill_and_decode_workers_of_a_v1alpha1_graph_wait_on_the_exported_volume(project):
    graph = project.use("alpha").export("team.yaml")["DynamoGraphDeployment"]

    waits = [each.pod["initContainers"][0] for each in components_of(graph) if each.is_worker]
    assert [each["volumeMounts"][0]["name"] for each in waits] == ["team-model-cache"] * 2
    assert (graph["metadata"], graph["spec"]["pvcs"]) == (
        {"name": "team"},
        [{"create": False, "name": "team-model-cache"}],
    )
    assert "The Secret hf-token." in project.top


def test_a_commit_comes_from_the_settings_then_the_latest_result_then_the_hub(project, hub):
    project.export("b200")
    assert f"{MODEL}@{hub.repositories[MODEL].commit}, from main at {hub.url}" in project.top

    project.result("results/b200/20260101-000000", "a" * 40)
    project.result("results/b200/20260102-000000", "b" * 40)
    project.result("results/b200/20260103-000000", "c" * 40, valid=False)
    project.result("results/b200/20260104-000000", "c" * 40, "serving.revision=next")
    project.result("results/b200/20260105-000000", "c" * 40, "download.endpoint=http://mock.invalid")
    project.export("b200")
    assert f"{MODEL}@{'b' * 40}, from run 20260102-000000" in project.top

    project.export("b200", f"serving.revision={'d' * 40}")
    assert f"hf download {MODEL} --revision={'d' * 40}" in project.text


def test_images_get_the_digests_of_the_latest_real_result(project):
    image = project.plan("b200").serving.image
    project.result("results/b200/20260103-000000", "a" * 40, "cluster.kind=sandbox", images={image: "sha256:3"})
    project.export("b200")
    assert f"Pinned by tag only, as no result has a digest: - {image} " in project.top

    project.result("results/b200/20260101-000000", "a" * 40, images={image: "sha256:1"})
    project.result("results/b200/20260102-000000", "a" * 40, images={image: "sha256:2"})
    graph = project.export("b200")["DynamoGraphDeployment"]

    assert {each["image"] for each in maps_in(graph) if "image" in each} == {f"{image}@sha256:2"}
    assert "by tag only" not in project.top


def test_the_tokens_secret_is_listed_once_if_the_graph_needs_it_too(project):
    project.use("alpha", ("hf-token", "hf-token-secret")).export("team.yaml")

    assert project.top.count("hf-token-secret") == 1
    assert "The Secret hf-token-secret, with the key HF_TOKEN." in project.top


def test_a_best_recipe_takes_the_commit_of_the_trials_beside_it(project):
    project.write("search/best.yaml", "extends: b200\n")
    project.write("search/tune.json", "{}")
    project.result("search/trials/1", "a" * 40)

    project.export("search/best.yaml")

    assert f"{MODEL}@{'a' * 40}" in project.top


def test_with_no_commit_nothing_is_written_and_the_remedy_works(project, hub):
    hub.set_rules({DRAFT: HubRule(missing=True)})

    with pytest.raises(RunError, match=f"No commit is known for {DRAFT}.*HTTP 404") as refusal:
        project.export("b200")

    assert not (project.root / "out").exists()
    project.export("b200", str(refusal.value).split("'")[-2].replace("COMMIT", "e" * 40))
    assert f"{DRAFT}@{'e' * 40}" in project.top


def test_credentials_become_references_that_are_named_at_the_top(project):
    own = ["serving.env.S3_SECRET_KEY=first-marker-123", "serving.prefill.env.S3_SECRET_KEY=other-marker-456"]

    project.export("b200", "serving.workers=4", "serving.transport=tcp", "serving.secretEnv.LICENSE=vendor", *own)

    assert "marker" not in project.text
    assert "-credentials, with the key S3_SECRET_KEY and the key S3_SECRET_KEY_2." in project.top
    assert "The Secret vendor, with the key LICENSE." in project.top


def test_a_credential_in_an_argument_is_refused(project):
    project.use(
        "beta",
        (
            "- --max-model-len=4096",
            "- --max-model-len=4096\n                - --served-model-name=sk-Marker1Marker2Marker3Marker4",
        ),
    )

    with pytest.raises(InputError, match="puts a credential into the DynamoGraphDeployment team"):
        project.export("team.yaml")


def test_faked_acceptance_and_cache_resets_are_taken_out_and_named(project):
    fake = "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"
    objects = project.export("b200", f"serving.env={{{fake}: '2.88', VLLM_SERVER_DEV_MODE: '1'}}")
    assert not {fake, "VLLM_SERVER_DEV_MODE"} & set(variables(objects))
    assert (
        f"faked by {fake}. THE MEASURED SPEED DOES NOT HOLD. - These variables are left out: VLLM_SERVER" in project.top
    )

    options = project.use("beta", ("key: real", "key: fake")).export("team.yaml")["ConfigMap"]["data"]
    assert json.loads(options["fake"]) == json.loads(options["real"])
    assert "DOES NOT HOLD" in project.top


@pytest.mark.parametrize(
    ("before", "after"), [("export SGLANG_SIMULATE_ACC_LEN=3; ", ""), ("", " --load-format dummy")]
)
def test_faking_that_cannot_be_taken_out_is_refused(project, before, after):
    project.script(f"{before}python3 -m dynamo.vllm --model lab/tiny --max-model-len 4096{after}")

    with pytest.raises(InputError, match="its answers would not be the model's"):
        project.export("team.yaml")


def test_a_users_text_stays_text(project):
    text = "on\u2028kind: $(HOME) 'a\": #b"
    tolerations = json.dumps([{"key": "a\nresources: [x]", "operator": "Exists"}])

    objects = project.export("cpu", f"serving.env.NOTE={json.dumps(text)}", f"cluster.tolerations={tolerations}")

    assert variables(objects)["NOTE"]["value"] == text.replace("$", "$$")
    assert "\nresources: [x]" not in (project.root / "out/kustomization.yaml").read_text()


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_file_of_the_users_is_never_replaced(project, exported_before):
    if exported_before:
        project.export("cpu")
    project.write("out/server.yaml", "mine: true\n")
    before = {file: file.read_bytes() for file in project.root.glob("out/*")}

    with pytest.raises(InputError, match=r"server\.yaml was edited, or is not from"):
        project.export("b200")

    assert {file: file.read_bytes() for file in project.root.glob("out/*")} == before


def test_a_second_export_replaces_the_first_and_leaves_other_files(project):
    project.export("cpu")
    notes = project.write("out/notes.md", "mine")

    assert "Deployment" not in project.export("b200")
    assert notes.read_text() == "mine"


def test_a_changed_engine_setting_replaces_the_workers_and_not_the_frontend(project):
    exports = [project.export("b200", f"serving.engineConfig.kv_cache_config.dtype={each}") for each in ("fp8", "auto")]

    (frontend, worker), (new_frontend, new_worker) = (components_of(each["DynamoGraphDeployment"]) for each in exports)
    assert frontend.pod == new_frontend.pod
    assert worker.pod != new_worker.pod
    assert new_worker.pod["volumes"][1]["configMap"]["name"] == exports[1]["ConfigMap"]["metadata"]["name"]


def test_a_graphs_variables_follow_their_renamed_config_map(project):
    objects = project.use("beta").export("team.yaml")

    named = {each[key] for each, key in references(objects["DynamoGraphDeployment"], "ConfigMap")}
    assert named == {objects["ConfigMap"]["metadata"]["name"]}


def test_a_job_keeps_its_name_only_while_it_is_unchanged(project):
    changes = [[], [], [f"download.commits={{{DRAFT}: {'e' * 40}}}"], ["download.image=python:3.12-slim"]]

    first, again, *others = (project.export("b200", *sets)["Job"]["metadata"]["name"] for sets in changes)

    assert first == again
    assert len({first, *others}) == 3


class Volume:
    """Runs an export's scripts on a folder, with an `hf` that makes an empty snapshot."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def local(self, text):
        return re.sub(r"(?<![\w-])/model-cache\b", str(self.folder), text)

    def script(self, objects, meanwhile=":"):
        (main,) = objects["Job"]["spec"]["template"]["spec"]["containers"]
        found = re.findall(r"hf download (\S+) --revision=(\w+)", main["args"][0])
        snapshots = " ".join(f"/model-cache/hub/{hub_folder(name)}/snapshots/{commit}" for name, commit in found)
        hf = f"hf() {{ mkdir -p {snapshots}; {meanwhile}; }}"
        return self.local(f"JOB_UID={uuid.uuid4()}; {hf}\n{main['args'][0]}")

    def run(self, script):
        return subprocess.run(["/bin/sh", "-ec", script], capture_output=True).returncode == 0

    def starts(self, objects):
        server = objects.get("DynamoGraphDeployment") or objects["Deployment"]
        script = components_of(server)[-1].pod["initContainers"][0]["command"][-1]
        return self.run(f"sleep() {{ exit 1; }}; {self.local(script)}")


@pytest.fixture
def volume(tmp_path):
    return Volume(tmp_path / "volume")


@pytest.mark.parametrize("revision", ["main", "next"])
def test_a_later_export_does_not_change_what_an_earlier_one_loads(project, volume, revision):
    def loaded(objects):
        worker = components_of(objects["DynamoGraphDeployment"])[-1].main
        if paths := re.findall(r"/model-cache/pinned/[\w./-]+", " ".join(worker["args"])):
            return Path(volume.local(paths[0])).resolve(strict=True).name
        home = Path(volume.local(variables({"": worker})["HF_HUB_CACHE"]["value"]), hub_folder(SMALL))
        return (home / "snapshots" / (home / "refs/main").read_text()).resolve(strict=True).name

    first, second = (
        project.export("l4", f"serving.revision={revision}", f"download.commits={{{SMALL}: {each * 40}}}")
        for each in "ab"
    )

    assert volume.run(volume.script(first))
    assert (volume.starts(first), volume.starts(second)) == (True, False)
    assert volume.run(volume.script(second))
    assert (volume.starts(first), volume.starts(second)) == (True, True)
    assert (loaded(first), loaded(second)) == ("a" * 40, "b" * 40)
    assert not list(volume.folder.glob("hub/*/refs")), "A benchmark on the same PVC reads these."


def test_going_back_fills_a_folder_with_the_earlier_commit_even_if_the_later_download_ends_last(project, volume):
    project.script("python3 -m dynamo.vllm --model /cache/ours --served-model-name lab/tiny --max-model-len 4096")
    first, second = (
        project.export("team.yaml", "serving.folders={ours: lab/tiny}", f"download.commits={{lab/tiny: {each * 40}}}")
        for each in "ab"
    )

    def served_after(script):
        assert volume.run(script)
        return (volume.folder / "ours").resolve().name[-1], volume.starts(first), volume.starts(second)

    assert served_after(volume.script(first)) == ("a", True, False)
    assert served_after(volume.script(second)) == ("b", False, True)
    rollback = project.write("rollback.sh", volume.script(first))
    overtaken = volume.script(second, meanwhile=f"sh -e {rollback}")
    assert served_after(overtaken) == ("a", True, False)
    retried = overtaken.replace(f"sh -e {rollback}", ":")
    assert served_after(retried) == ("a", True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "rules", "loaded"),
    [
        ("cpu", {}, "SmolLM2-135M-Instruct-Q4_K_M.gguf"),
        ("b200", {MODEL: HubRule(corrupt_file="model-00002-of-00002.safetensors")}, None),
    ],
)
def test_the_download_lets_workers_start_only_on_verified_files(project, hub, volume, stack, rules, loaded):
    objects = project.export(stack)
    (main,) = objects["Job"]["spec"]["template"]["spec"]["containers"]
    hub.set_rules(rules)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HF_HOME": str(volume.folder), "HF_ENDPOINT": hub.url}
    env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "JOB_UID": "1"}

    script = volume.local(main["args"][0])
    done = subprocess.run([*main["command"], script], env=env, capture_output=True, text=True)

    assert (done.returncode == 0, volume.starts(objects)) == (bool(loaded), bool(loaded)), done.stderr
    if loaded:
        (path,) = (word for word in components_of(objects["Deployment"])[0].main["args"] if word.endswith(loaded))
        file = Path(volume.local(path.rpartition("=")[2]))
        assert list(file.parent.iterdir()) == [file]
        cache = volume.local(variables(objects)["HF_HUB_CACHE"]["value"])
        assert Path(snapshot_download(GGUF, cache_dir=cache, local_files_only=True), loaded).samefile(file)
    else:
        assert "Checksum verification failed" in done.stdout + done.stderr


def test_the_folder_keeps_the_transport_of_the_cluster_that_was_measured_and_names_what_it_needs(project):
    sets = ["serving.workers=5", "serving.prefill.workers=3"]
    with pytest.raises(InputError, match="not an image with EFA support"):
        project.export("b200", *sets)

    objects = project.export("b200", *sets, "serving.image=nvcr.io/nvidia/ai-dynamo/tensorrtllm-runtime:1.5.0-efa")

    assert variables(objects)["TRTLLM_NIXL_KVCACHE_BACKEND"]["value"] == "LIBFABRIC"
    assert "TLLM_LOG_LEVEL" not in variables(objects)
    assert "vpc.amazonaws.com/efa: '1'" in project.text
    assert "Nodes with EFA in one zone" in project.top
