"""Timestamps, sessions and whole chats."""

import base64
import io
import json

import pytest
from PIL import Image

from dynorig.tune.replay_inputs import trace_of
from dynorig_perf.errors import InputError
from dynorig_perf.job.inputs import StagingInput
from dynorig_perf.job.stage import stage_workload
from dynorig_perf.runner.aiperf_command import point_command
from dynorig_perf.runner.aiperf_hooks import BLOCK_TOKENS_VARIABLE, tag_images
from dynorig_perf.specs import WorkloadSpec
from dynorig_perf.workloads.sharegpt import write_with_prefix
from tests.perf.test_job_benchmark import job_input
from tests.perf.test_workloads import chat, lines, read


def turn(tokens, **more):
    return {"input_length": tokens, "output_length": 10, **more}


def test_a_schedule_keeps_timestamps_and_delays_and_divides_them_by_the_speedup(tmp_path):
    rows = [
        turn(5, timestamp=3000, session_id=7),
        turn(5, timestamp="1000"),
        turn(5, delay=500, session_id=7),
        turn(5, timestamp=60_000, session_id=7),
    ]

    found, kept = read(tmp_path, lines(rows), schedule="timestamps", speedup=2, time_unit="ms")

    assert [row.get("timestamp") or row["delay"] for row in kept] == [1500, 500, 250, 30_000]
    assert (found.scheduled_seconds, found.conversations, found.warnings) == (1, 2, [])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({}, "line 2: `timestamp` is missing"),
        ({"Timestamp": 5}, "Rename `Timestamp`"),
        ({"timestamp": "2026-01-01T00:00:00Z"}, "Give a number of milliseconds"),
        ({"timestamp": float("nan")}, "is NaN"),
        ({"timestamp": 0}, "have the same timestamp"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_rejected(tmp_path, second, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, lines([turn(5, timestamp=0), turn(5, **second)]), schedule="timestamps")


@pytest.mark.parametrize(
    "seconds", [[0, 0.513, 1.026], [5, 6, 9], [0.5, 30.25, 61], [1.8e9, 1.8e9 + 600, 1.8e9 + 900]], ids=str
)
@pytest.mark.parametrize("speedup", [1, 0.001])
def test_timestamps_that_look_like_seconds_need_their_unit(tmp_path, seconds, speedup):
    rows, settings = lines(turn(5, timestamp=at) for at in seconds), {"schedule": "timestamps", "speedup": speedup}
    span = (seconds[-1] - seconds[0]) / speedup

    with pytest.raises(InputError, match=r"Set benchmark\.workload\.timeUnit"):
        read(tmp_path, rows, **settings)
    assert read(tmp_path, rows, time_unit="s", **settings)[0].scheduled_seconds == pytest.approx(span)
    assert read(tmp_path, rows, time_unit="ms", **settings)[0].scheduled_seconds == pytest.approx(span / 1000)


@pytest.mark.parametrize("delay", [1.5, 30, 60, 900])
def test_delays_that_could_be_seconds_need_their_unit(tmp_path, delay):
    rows = lines([turn(5, session_id=1), turn(5, session_id=1, delay=delay)])

    with pytest.raises(InputError, match=r"`delay` .* Set benchmark\.workload\.timeUnit"):
        read(tmp_path, rows)
    assert read(tmp_path, rows, time_unit="ms")[1][1]["delay"] == delay


def test_a_delay_whose_unit_is_assumed_is_named_in_the_results_notes(tmp_path):
    rows = lines([turn(5, session_id=1), turn(5, session_id=1, delay=1500)])

    (note,) = read(tmp_path, rows)[0].differences
    assert note.startswith("`delay` is read as milliseconds in 1 row.")
    assert read(tmp_path, rows, time_unit="ms")[0].differences == []


def test_the_time_unit_applies_to_delays_too(tmp_path):
    rows = lines([turn(5, session_id=1), turn(5, session_id=1.0, delay=1.5)])

    assert read(tmp_path, rows, time_unit="s")[1][1] == turn(5, session_id="s1", delay=1500)


@pytest.mark.parametrize("missing", [float("nan"), "NaN", "None", "null", " ", -1, -1.0], ids=repr)
def test_rows_whose_session_is_a_missing_value_stand_alone(tmp_path, missing):
    found, kept = read(tmp_path, lines([turn(500, session_id=missing)] * 3))

    assert (kept, found.conversations, found.input_tokens) == ([turn(500)] * 3, 3, 1500)
    assert "missing value" in found.warnings[0]


@pytest.mark.parametrize("session", [False, [], float("inf"), 1e18], ids=repr)
def test_a_session_id_that_could_join_unrelated_rows_is_refused(tmp_path, session):
    with pytest.raises(InputError, match="line 1: `session_id` is"):
        read(tmp_path, lines([turn(5, session_id=session)]))


def test_a_whole_prompt_that_is_shorter_than_its_history_is_refused(tmp_path):
    rows = [turn(512, session_id="a", hash_ids=[1], output_length=900), turn(600, session_id="a", hash_ids=[1, 2])]

    with pytest.raises(InputError, match=r"line 2: `input_length` is 600, .* already hold 1,412"):
        read(tmp_path, lines(rows))


def test_a_turn_counts_against_the_context_with_its_history(tmp_path):
    found, kept = read(tmp_path, lines([turn(1000, session_id="a")] + [turn(1000, session_id="a", delay=9000)] * 2))

    assert (found.rows, found.conversations, found.too_long, found.input_tokens) == (3, 1, 1, 1000 + 2010)
    assert kept[1] == turn(1000, session_id="s1", delay=9000)


def test_turns_that_list_their_whole_prompt_are_sent_at_that_length(tmp_path):
    rows = [turn(600, session_id="a", hash_ids=[1, 2]), turn(1100, session_id="a", hash_ids=[1, 3, 4])]

    found, kept = read(tmp_path, lines(rows))

    assert kept[1] == turn(1100 - 610, session_id="s1")
    assert found.input_tokens == 600 + 1100
    assert "read as the whole prompt" in found.warnings[0]


def test_blocks_of_another_size_can_be_replayed(tmp_path):
    rows = [turn(48, hash_ids=[1, 2, 3])]

    assert read(tmp_path, lines(rows), block_tokens=16)[1] == rows


def test_a_smaller_block_size_is_told_from_the_rows_for_the_client_and_the_prediction(tmp_path):
    rows = [turn(64, hash_ids=[1]), turn(192, hash_ids=[1, 2, 3])]
    found, kept = read(tmp_path, lines(rows))
    spec = WorkloadSpec(kind="trace", source=str(tmp_path / "workload"))

    staged = stage_workload(StagingInput(workload=spec, context_length=4096), tmp_path, print)
    job = job_input(workload=spec.model_dump()).model_copy(update={"workload": staged})

    assert (kept, found.shared_tokens) == (rows, 64)
    assert point_command(job, 1).env[BLOCK_TOKENS_VARIABLE] == "64"
    assert trace_of(spec).block_tokens == 64


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([turn(2048, hash_ids=[1, 2])], {}),
        ([turn(192, hash_ids=[1, 2, 3]), turn(1024, hash_ids=[1, 2])], {}),
        ([turn(192, hash_ids=[1, 2, 3])], {"block_tokens": 512}),
    ],
)
def test_too_few_ids_mixed_sizes_or_a_contrary_setting_give_no_block_size(tmp_path, rows, settings):
    with pytest.raises(InputError, match=f"line {len(rows)}: there are . hash_ids"):
        read(tmp_path, lines(rows), **settings)


CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
AGENT = {
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}, IMAGE]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "Dry", "tool_call_id": "1"},
        {"role": "assistant", "content": "No."},
        {"role": "user", "content": "Thanks"},
    ],
}


def test_by_default_a_chat_gives_its_first_prompt_with_its_system_prompt_tools_and_images(tmp_path):
    found, kept = read(tmp_path, lines([AGENT | {"temperature": 0}, chat(("gpt", "alone"))]), "sharegpt")

    assert kept == [{"messages": AGENT["messages"][:2], "tools": AGENT["tools"], "output_length": 256}]
    assert [warning.split()[0] for warning in found.warnings] == ["Conversations", "`temperature`", "Later"]


def test_a_system_prompt_counts_against_the_context_and_an_image_alone_is_a_prompt(tmp_path):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}

    found, kept = read(tmp_path, lines([chat(("human", "Hi")) | {"system": "word" * 3000}, image]), "sharegpt")

    assert (found.too_long, kept[1]["messages"]) == (1, image["messages"])


def test_a_chat_of_thousands_of_turns_is_refused_unless_only_its_first_is_sent(tmp_path):
    long = lines([chat(*[("human", "Hi"), ("gpt", "Hello")] * 4000)])

    assert read(tmp_path, long, "sharegpt")[0].rows == 1
    with pytest.raises(InputError, match="line 1: this chat has more than 500 turns"):
        read(tmp_path, long, "sharegpt", turns="all")


@pytest.mark.parametrize("order", [("tools", "messages"), ("messages", "tools")], ids="-".join)
@pytest.mark.parametrize("system", ["Rule. " * 200, [{"type": "text", "text": "Rule. " * 200}]], ids=["text", "parts"])
def test_points_share_no_prefix_and_the_rows_of_one_point_keep_theirs(tmp_path, order, system):
    tools = [{"parameters": {"description": "Long. " * 200}, "name": "weather"}]
    rows = [chat(("human", question)) | {"system": system, "tools": tools} for question in "AB"]
    (tmp_path / "staged").write_text(lines(read(tmp_path, lines(rows), "sharegpt")[1]))

    def prompts(seed):
        write_with_prefix(tmp_path / "staged", tmp_path / "point", seed)
        sent = map(json.loads, (tmp_path / "point").read_text().splitlines())
        return [json.dumps([row[key] for key in order]) for row in sent]

    (first, second), (later, _) = prompts(1), prompts(2)
    assert first[:80] != later[:80]
    assert first.replace('"A"', '"B"') == second


def showing(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}, "uuid": "u"}]}]}


@pytest.mark.parametrize(("form", "mode"), [("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("WEBP", "RGB")])
def test_points_share_no_inline_image_and_the_rows_of_one_point_keep_theirs(tmp_path, form, mode):
    Image.new("RGB", (90, 60), "red").convert(mode).save(file := io.BytesIO(), form)
    row = showing(f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}")

    def pixels(seed):
        (tmp_path / "point").write_text(lines([row, row]))
        tag_images(tmp_path / "point", seed)
        first, second = (tmp_path / "point").read_text().splitlines()
        (part,) = json.loads(first)["messages"][0]["content"]
        image = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        assert (second, image.size, image.format, part.get("uuid")) == (first, (90, 60), form, None)
        return image.convert("RGB").resize((22, 15)).tobytes()

    assert len({pixels(seed) for seed in range(20)}) == 20


@pytest.mark.parametrize(("url", "notes"), [("https://example.com/cat.jpg", 1), ("data:,damaged", 0)])
def test_an_image_that_cannot_be_tagged_is_sent_as_it_is_and_a_linked_one_is_noted(tmp_path, url, notes):
    found, kept = read(tmp_path, lines([showing(url)]), "sharegpt")
    (tmp_path / "point").write_text(lines(kept))

    tag_images(tmp_path / "point", 1)

    assert url in (tmp_path / "point").read_text()
    assert sum("cannot be tagged in 1 row" in each for each in found.differences) == notes


def test_on_request_a_chat_is_replayed_whole_up_to_each_answer(tmp_path):
    found, kept = read(tmp_path, lines([AGENT]), "sharegpt", turns="all", output_tokens=9)

    common = {"session_id": "s1", "output_length": 9, "tools": AGENT["tools"]}
    assert kept == [common | {"messages": AGENT["messages"][:end]} for end in (2, 4, 6)]
    assert (found.rows, found.conversations, found.warnings) == (3, 1, [])


def test_sharegpt_speakers_become_roles(tmp_path):
    row = chat(("gpt", "continued"), ("Human", "Hi"), ("gpt", "Hello")) | {"system": "S", "tools": '[{"name": "f"}]'}

    found, (kept,) = read(tmp_path, lines([row]), "sharegpt", turns="all")

    assert kept["messages"] == [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    assert kept["tools"] == [{"type": "function", "function": {"name": "f"}}]
    assert "before the first user turn are dropped from 1 row" in found.warnings[0]
    with pytest.raises(InputError, match="line 1: 'narrator' is not a role"):
        read(tmp_path, lines([chat(("narrator", "Once"))]), "sharegpt", turns="all")
    with pytest.raises(InputError, match="line 1: a message from system has no text"):
        read(tmp_path, lines([chat(("system", None), ("human", "Hi"))]), "sharegpt", turns="all")


@pytest.mark.parametrize("turns", ["first", "all"])
def test_repeated_prompts_are_counted(tmp_path, turns):
    chats = [chat(("human", f"Question {number % 2}")) for number in range(40)]

    found, _ = read(tmp_path, json.dumps(chats), "sharegpt", turns=turns)

    assert found.warnings == ["38 of 40 prompts repeat an earlier one, so the server can answer them from its cache."]
