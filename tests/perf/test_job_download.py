"""The real `hf download`, against the sandbox's hub mirror on loopback."""

import json
import os
import subprocess
import sys
import threading

import pytest

from dynorig.sandbox.hub.repositories import SHARDS, File, Repositories
from tests.faults.hub import FaultyHub, HubRule

MODEL, DRAFT, GGUF = "org/model", "org/draft", "org/model-GGUF"
TOKEN = "hf_markerMARKERmarker"
# As in its image, there is no pydantic.
PROGRAM = """
import os, sys
sys.modules["pydantic"] = None
from dynorig_perf.job import download, runtime
runtime.RETRY_PAUSES_SECONDS = (0,)
if bytes_per_minute := os.environ["BYTES_PER_MINUTE"]:  # All the time after the listing is then for the bytes.
    probe_all = download._probe_all
    def listed(*arguments):
        download._BASE_TIMEOUT_MINUTES, download._SLOWEST_BYTES_PER_MINUTE = 0, float(bytes_per_minute)
        return probe_all(*arguments)
    download._probe_all = listed
runtime.run_job(download.download, sys.argv[1])
"""


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with FaultyHub(("127.0.0.1", 0), Repositories(tmp_path, [], {})) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir(mode=0o700)
    return tmp_path / "volume"


@pytest.fixture
def download(hub, volume, tmp_path):
    def run(*checkpoints, token="", refresh=0, bytes_per_minute="", **more):
        order = [each if isinstance(each, dict) else {"repository": each} for each in checkpoints]
        env = {
            "DYNORIG_INPUT": json.dumps({"checkpoints": order, "refresh": refresh} | more),
            "HF_HOME": str(volume),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_address[1]}",
            "HF_TOKEN": token,
            "TMPDIR": str(tmp_path),
            "BYTES_PER_MINUTE": str(bytes_per_minute),
        }
        hub.requests.clear()
        job = subprocess.run(
            [sys.executable, "-c", PROGRAM, tmp_path / "summary"], env=env, capture_output=True, text=True
        )
        summary = (tmp_path / "summary").read_text()
        assert job.stderr == ""
        assert "marker" not in job.stdout + summary
        assert job.returncode == ("error" in json.loads(summary))
        return json.loads(summary)

    return run


def fetched(hub):
    return [path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "/resolve/" in path]


def loads_offline(volume, repository):
    code = f"import huggingface_hub as hub; hub.snapshot_download({repository!r}, local_files_only=True)"
    return (
        subprocess.run([sys.executable, "-c", code], env={"HF_HOME": str(volume)}, capture_output=True).returncode == 0
    )


@pytest.mark.slow
def test_the_timeout_follows_the_listed_size_unless_the_user_set_one(download):
    late = download(MODEL, bytes_per_minute=3e9, timeoutFollowsSize=True)  # Its 2 MB get a twentieth of a second.

    assert "did not end within 0 minutes" in late["error"]
    assert "download.timeoutMinutes" in late["error"]
    assert download(MODEL, bytes_per_minute=1e6, timeoutFollowsSize=True)["downloadedBytes"]
    assert download(DRAFT, bytes_per_minute=3e9, timeoutFollowsSize=False)["downloadedBytes"]


@pytest.mark.slow
def test_a_checkpoint_is_fetched_once_and_mended_when_it_changes(download, hub, volume):
    hub.set_rules({MODEL: HubRule(token=TOKEN)})
    first = download(MODEL, token=f"{TOKEN}\n")
    shard = volume / "pinned" / MODEL / "main" / SHARDS[0]
    whole = shard.read_bytes()

    assert (volume / "hub/models--org--model/refs/main").read_text() == first["commits"][MODEL]
    assert all(path.stat().st_mode & 0o004 for path in (volume, *(volume / "hub").rglob("*")))
    assert download(MODEL, token=TOKEN) == first | {"downloadedBytes": 0}
    assert fetched(hub) == []

    shard.write_bytes(bytes(len(whole)))
    assert download(MODEL, token=TOKEN)["downloadedBytes"] == len(whole)
    assert shard.read_bytes() == whole


@pytest.mark.slow
def test_one_file_can_be_fetched_and_the_repository_still_loads_offline(download, hub, volume):
    download({"repository": GGUF, "include": ["model-Q8_0.gguf", "config.json", "vocab.*"]})

    assert sorted(os.listdir(volume / "pinned" / GGUF / "main")) == ["config.json", "model-Q8_0.gguf"]  # noqa: PTH208
    assert loads_offline(volume, GGUF)


@pytest.mark.parametrize(
    ("rule", "token", "message"),
    [
        (HubRule(token=TOKEN), "", "org/draft needs a Hugging Face token, and the token is missing"),
        (HubRule(token="hf_other"), TOKEN, "rejected the token for org/draft"),
        (HubRule(token=TOKEN, approved=False), TOKEN, "not approved for org/draft"),
        (HubRule(missing=True), "", "org/draft was not found"),
        (HubRule(), "hf_marker\nmarker", "holds a space or an odd character"),
        (HubRule(claimed_bytes=10**17), "", "bytes (200,000,000.0 GB) are needed"),
    ],
)
def test_a_fault_of_any_checkpoint_is_named_before_anything_is_fetched(download, hub, rule, token, message):
    hub.set_rules({DRAFT: rule})

    assert message in download(MODEL, DRAFT, token=token)["error"]
    assert fetched(hub) == []


def test_a_misspelt_file_is_refused_with_those_that_exist(download):
    error = download({"repository": GGUF, "include": ["model-Q4.gguf", "config.json"]})["error"]

    assert "no file that matches model-Q4.gguf" in error
    assert "model-Q4_K_M.gguf" in error


@pytest.mark.slow
def test_wrong_bytes_never_pass_and_the_next_run_fetches_only_what_is_missing(download, hub, volume):
    hub.set_rules({MODEL: HubRule(corrupt_file=SHARDS[1])})

    assert f"{SHARDS[1]} of org/model came twice with a hash" in download(MODEL)["error"]
    assert not (volume / "pinned").exists()
    assert not loads_offline(volume, MODEL)

    hub.set_rules({})
    assert "commits" in download(MODEL)
    assert fetched(hub) == [SHARDS[1]]


@pytest.mark.slow
def test_a_branch_keeps_its_verified_commit_until_refresh_is_raised(download, hub, volume):
    first = download(MODEL)["commits"][MODEL]
    (volume / "verified" / MODEL / "main.refresh").unlink()  # Earlier releases wrote no such file.
    repository = hub._repositories[MODEL]
    del repository.__dict__["commit"]
    repository.files["README.md"] = File(b"news", in_lfs=False)
    newer = repository.commit
    del repository.files["README.md"]  # The mock hub lists the same files for every commit.

    assert download(MODEL)["commits"][MODEL] == first != newer
    assert (volume / "hub/models--org--model/refs/main").read_text() == first
    assert download(MODEL, refresh=1)["commits"][MODEL] == newer
    repository.__dict__["commit"] = "f" * 40
    assert download(MODEL, refresh=1)["commits"][MODEL] == newer


def test_a_model_that_is_too_large_or_too_short_is_rejected_before_its_weights_are_fetched(download, hub):
    hub.set_rules({MODEL: HubRule(claimed_bytes=405 * 10**9)})
    error = download(MODEL, limits={"checkpoints": [MODEL], "weightBytes": 70 * 10**9, "contextLength": 2**22})["error"]

    assert "take 810.0 GB, but one worker's GPUs have room for 70.0 GB" in error
    assert "allows 2,097,152" in error
    assert fetched(hub) == ["config.json"]


def test_a_model_folder_must_be_on_the_volume(download, volume):
    assert "ours does not exist" in download(folders=["ours"])["error"]
    (volume / "ours").mkdir()
    (volume / "ours/config.json").write_text('{"max_position_embeddings": 100}')
    assert "has no weights" in download(folders=["ours"])["error"]
    (volume / "ours/model.safetensors").write_text("weights")
    assert "allows 100" in download(folders=["ours"], limits={"contextLength": 101})["error"]
    assert "error" not in download(folders=["ours"], limits={"contextLength": 100})


@pytest.mark.slow
def test_a_pinned_commit_is_what_the_branch_name_loads(download, volume):
    commit = "ab" * 20

    assert download(DRAFT, commits={DRAFT: commit})["commits"] == {DRAFT: commit}
    assert (volume / "hub/models--org--draft/refs/main").read_text() == commit


@pytest.mark.slow
def test_no_folder_is_left_open_to_every_user(download, volume):
    for name in ("modules", "perf", "hub/.locks"):
        (volume / name).mkdir(parents=True)
        (volume / name).chmod(0o777)

    download(MODEL)

    assert [path for path in volume.rglob("*") if path.stat().st_mode & 0o002] == []
    assert (volume / "perf/runs").stat().st_mode & 0o777 == 0o770
