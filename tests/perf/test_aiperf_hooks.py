"""dynorig's changes to AIPerf, tried on the real one."""

import json
import subprocess

from dynorig.sandbox.toolbox import toolbox
from dynorig_perf.job.inputs import StagedWorkload
from dynorig_perf.runner.aiperf_command import point_command
from tests.e2e.harness import ROOT
from tests.perf.test_job_benchmark import FIXED, job_input

TWO_READERS = """
import io, time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Fake
from aiperf.dataset.memory_map_utils import MemoryMapDatasetClient
from dynorig_perf.runner import aiperf_hooks

class SlowFile(io.BytesIO):
    def seek(self, offset):
        super().seek(offset)
        time.sleep(0.2)

places = {"a": Fake(offset=0, size=1), "b": Fake(offset=1, size=1)}
client = Fake(index=Fake(offsets=places), data_mmap=SlowFile(b"ab"), _deserialize_conversation=bytes.decode)

def read_both():
    return list(ThreadPoolExecutor(2).map(lambda name: MemoryMapDatasetClient.get_conversation(client, name), "ab"))

assert not aiperf_hooks.install_hooks()
print(*read_both())
"""


def test_every_hook_fits_and_two_threads_each_get_their_own_prompt():
    python = toolbox(print).aiperf / "bin/python"

    done = subprocess.run([python, "-c", TWO_READERS], cwd=ROOT / "perf", capture_output=True, text=True)

    assert done.stdout == "a b\n", done.stderr


FULL_SLOTS = """
import asyncio
from types import SimpleNamespace as Fake
from aiperf.credit.issuer import CreditIssuer
from dynorig_perf.runner import aiperf_hooks

async def record(seconds):
    print("slept", seconds)

async def issue(turn):
    return True

aiperf_hooks.install_hooks()
asyncio.sleep = record
for free in (True, False):
    slots = Fake(try_acquire_session_slot=lambda *_: free, try_acquire_prefill_slot=lambda *_: True)
    checker = Fake(can_start_new_session=lambda: True)
    issuer = Fake(_stop_checker=checker, _concurrency_manager=slots, _phase=None, _issue_credit_internal=issue)
    print(asyncio.run(CreditIssuer.try_issue_credit(issuer, Fake(turn_index=0))))
"""


def test_aiperf_sleeps_only_when_no_slot_is_free():
    python = toolbox(print).aiperf / "bin/python"

    done = subprocess.run([python, "-c", FULL_SLOTS], cwd=ROOT / "perf", capture_output=True, text=True)

    assert done.stdout.splitlines() == ["True", "slept 0.001", "None"], done.stderr


SAME_PLACES = """
from types import SimpleNamespace as Fake
from random import Random
from aiperf.dataset.generator.prompt import PromptGenerator
from dynorig_perf.runner import aiperf_hooks

def prompts(seed):
    generator = Fake(_tokenized_corpus=list(range(1000)), _corpus_size=1000, _corpus_rng=Random(seed), trace=id)
    return {tuple(PromptGenerator._sample_tokens(generator, 32)) for _ in range(500)}

print(bool(prompts(1) & prompts(2)))
aiperf_hooks.install_hooks()
print(bool(prompts(1) & prompts(2)), *set(map(len, prompts(1))))
"""


def test_two_large_points_generate_no_prompt_in_common():
    python = toolbox(print).aiperf / "bin/python"

    done = subprocess.run([python, "-c", SAME_PLACES], cwd=ROOT / "perf", capture_output=True, text=True)

    assert done.stdout.splitlines() == ["True", "False 32"], done.stderr


SHARED_CORPUS = """
import json, os, sys
from pathlib import Path
from types import SimpleNamespace as Fake
from aiperf.common.tokenizer import Tokenizer
from aiperf.dataset.generator import prompt
from dynorig_perf.runner import aiperf_hooks

tokenizer, folder = Tokenizer.from_pretrained(sys.argv[1]), Path(sys.argv[1])
prompt.DEFAULT_CORPUS_FILE = folder / "corpus.txt"
os.environ[aiperf_hooks.SIGNALS_VARIABLE] = str(folder)

def corpus(tokenizer):
    generator = Fake(tokenizer=tokenizer, debug=id)
    prompt.PromptGenerator._initialize_corpus(generator)
    assert generator.tokenizer is tokenizer
    return generator._tokenized_corpus

own = corpus(tokenizer)
aiperf_hooks.install_hooks()
print(len(own) > 1000, corpus(Tokenizer.from_pretrained(sys.argv[1])) == own, corpus(None) == own)
"""


def test_the_corpus_has_aiperfs_own_tokens_though_the_tokenizers_file_truncates_and_is_tokenized_once(tmp_path):
    tools, folder = toolbox(print), tmp_path / "run"
    folder.mkdir()
    truncation = {"max_length": 8, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    tokenizer = json.loads((tools.tokenizer / "tokenizer.json").read_text()) | {"truncation": truncation}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "corpus.txt").write_text("".join(f"Line {number} of a naïve play.\n" for number in range(1000)))

    command = [tools.aiperf / "bin/python", "-c", SHARED_CORPUS, folder]
    done = subprocess.run(command, cwd=ROOT / "perf", capture_output=True, text=True)

    assert done.stdout.splitlines()[-1:] == ["True True True"], done.stderr


PARSE_FLAGS = """
import json, sys
from aiperf.cli import app
from aiperf.config.flags.resolver import resolve_config

for arguments in json.load(sys.stdin):
    flags = app.parse_args(arguments, exit_on_error=False)[1].arguments["cli_config"]
    (phase,) = resolve_config(flags, None).benchmark.phases
    print(phase.type, phase.requests, phase.sessions)
"""


def test_aiperf_reads_the_flags_of_each_load_as_they_are_meant(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input_length": 5, "output_length": 5}\n' * 10)
    staged = StagedWorkload(path=str(tmp_path / "rows.jsonl"), sha256="", rows=10, conversations=4)
    older = {"abilities": {"usage": False, "ignoreEos": False, "maxCompletionTokens": False}}
    jobs = [
        job_input(requestRate=2, workload=FIXED | {"sharedPrefixTokens": 500}, endpoint=older),
        job_input(requestRate=2, workload={"kind": "trace"}),
        job_input(workload={"kind": "trace", "schedule": "timestamps"}),
        job_input(workload={"kind": "sharegpt", "turns": "all"}),
    ]
    jobs = [job.model_copy(update={"workload": job.workload and staged}) for job in jobs]
    commands = json.dumps([point_command(job, 2).arguments for job in jobs])

    python = toolbox(print).aiperf / "bin/python"
    done = subprocess.run([python, "-c", PARSE_FLAGS], input=commands, cwd=tmp_path, capture_output=True, text=True)

    expected = ["poisson 10 None", "poisson 10 4", "fixed_schedule 10 None", "concurrency 10 4"]
    assert done.stdout.splitlines() == expected, done.stderr


READ_MODEL = """
import sys
from aiperf.cli import app
from aiperf.config.flags import resolver
from dynorig_perf.runner import aiperf_hooks

aiperf_hooks.install_hooks()
flags = app.parse_args(sys.argv[1:], exit_on_error=False)[1].arguments["cli_config"]
print(*resolver.resolve_config(flags, None).benchmark.get_model_names(), sep="\\n")
"""


def test_a_served_name_that_starts_with_a_dash_is_no_flag():
    arguments = point_command(job_input(workload=FIXED, endpoint={"model": "-odd,a=b"}), 2).arguments

    python = toolbox(print).aiperf / "bin/python"
    done = subprocess.run([python, "-c", READ_MODEL, *arguments], cwd=ROOT / "perf", capture_output=True, text=True)

    assert done.stdout == "-odd,a=b\n", done.stderr


QUOTED_SECRET = """
import asyncio, json, logging
from aiohttp import web
from aiperf.transports.aiohttp_client import AioHttpClient
from dynorig_perf.runner import aiperf_hooks

error = json.dumps({"error": {"message": "No redis://me:MadeUp123@cache with DB_PASSWORD=MadeUp123"}})
replies = [
    web.Response(status=500, text=error),
    web.Response(text=f"data: {error}\\n\\n", content_type="text/event-stream"),
    web.Response(text=f"event: error\\ndata: {error}\\n\\n", content_type="text/event-stream"),
]

async def answer(request):
    return replies.pop()

async def main():
    server = await asyncio.get_running_loop().create_server(web.Server(answer), "127.0.0.1", 0)
    client = AioHttpClient(timeout=30)
    while replies:
        record = await client.post_request(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", b"{}", {})
        print(record.error, record.responses)
    await client.close()

logging.basicConfig()
aiperf_hooks.install_hooks()
asyncio.run(main())
"""


def test_a_credential_that_a_worker_quotes_in_an_error_reaches_no_record_and_no_log():
    python = toolbox(print).aiperf / "bin/python"

    done = subprocess.run([python, "-c", QUOTED_SECRET], cwd=ROOT / "perf", capture_output=True, text=True)

    assert ["DB_PASSWORD=[hidden]" in line for line in done.stdout.splitlines()] == [True] * 3, done.stderr
    assert "MadeUp123" not in done.stdout + done.stderr
