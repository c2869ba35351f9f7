"""The verdict on servers with faults and odd habits, whose true speed is known."""

import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from dynorig_perf.consistency import PromptPlan
from dynorig_perf.export import SILENT_TOKENS
from dynorig_perf.job.inputs import StagedWorkload
from dynorig_perf.metrics import percentile
from dynorig_perf.runner.aiperf_command import point_command, prompt_plan
from dynorig_perf.runner.aiperf_hooks import describe_prompt, describe_stream
from dynorig_perf.specs import GoodputSpec, SloSpec
from dynorig_perf.verdict import judge, meets
from tests.perf.exports import counts, write_export
from tests.perf.simulated_streams import PROSE, Habits, one_by_one, tried
from tests.perf.test_job_benchmark import FIXED, job_input
from tests.perf.test_verdict import ANY_JSON

TOO_LONG = "This model's maximum context length is 128 tokens"
HELD = 10**6


def judged(folder, all_habits, *, forced=True, seed=0, hook=True, **options):
    records = one_by_one(all_habits, seed)
    for record in () if hook else records:
        del record["metadata"]["dynorig"]
    if hook:
        Path(folder, SILENT_TOKENS).write_text(str(max(map(tried, all_habits))))
    return judge(write_export(Path(folder), records, forced=forced, seconds=10**5, concurrency=1), gpus=1, **options)


@pytest.mark.parametrize(
    "habits",
    [
        Habits(silent_from=16, sends_empty=True),
        Habits(silent_from=16),
        Habits(silent_from=90, per_chunk=(3, 3), sends_empty=True),
        Habits(buffer_events=80),
        Habits(buffer_events=80, asked=256),
        Habits(buffer_ms=500),
        Habits(per_chunk=(20, 20), asked=40),
        Habits(per_chunk=(1, 4), words=PROSE),
        Habits(markers=tuple(range(5, 128, 5))),
        Habits(thought=96),
        Habits(thought=96, thought_field="reasoning_content", thought_usage="apart"),
        Habits(thought=20, buffer_events=40),
        Habits(thought=20, thought_usage="apart"),
        Habits(thought=96, thought_field="content"),
        Habits(thought=96, thought_field=None),
        Habits(thought=64, thought_field=None, thought_usage=None),
        Habits(thought=64, thought_field=None, per_chunk=(1, 4), words=PROSE),
        Habits(finish_delay_ms=900, role_first=True),
        Habits(thought=64, thought_field=None, thought_usage=None, words=("token ",)),
        Habits(asked=256, markers=(0, 1, 2), per_chunk=(1, 4), words=PROSE),
    ],
    ids=lambda habits: ",".join(name for name, value in vars(habits).items() if value != getattr(Habits, name)),
)
def test_a_healthy_server_of_50_tokens_a_second_reads_as_50(tmp_path, habits):
    point = judged(tmp_path, [habits] * 5)

    assert (point.valid, point.output_tokens, point.null_metrics) == (True, 5 * habits.asked, {}), point.problems
    assert point.user_tokens_per_second_p50 == pytest.approx(50, rel=0.025)
    assert not meets(point, SloSpec(user_tokens_per_second_p50=60))


@pytest.mark.parametrize("hook", [True, False])
@pytest.mark.parametrize("sends_empty", [True, False])
def test_an_answer_lasts_until_its_last_token_even_if_that_has_no_text(tmp_path, hook, sends_empty):
    point = judged(tmp_path, [Habits(asked=64, silent_from=16, sends_empty=sends_empty)] * 3, hook=hook)

    assert point.e2e_ms_p50 == pytest.approx(1360)
    assert point.user_tokens_per_second_p50 == (pytest.approx(50) if hook else None)


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (Habits(buffer_events=HELD), "arrived in one piece"),
        (Habits(buffer_events=125), "arrived in one piece"),
        (Habits(per_chunk=(128, 128)), "arrived in one piece"),
        (Habits(silent_from=17, per_chunk=(20, 20), sends_empty=True), "did not stream"),
        (Habits(silent_from=1), "did not stream"),
        (Habits(thought=64, thought_field=None, thought_usage=None, per_chunk=(2, 4), step_ms=5), "does not stream"),
        (Habits(thought=30, thought_field=None, thought_usage=None, per_chunk=(1, 4), words=PROSE), "does not stream"),
        (Habits(thought=128, thought_field=None), "did not stream"),
    ],
)
@pytest.mark.parametrize("count", [5, 6])
def test_answers_without_a_speed_keep_the_throughput_and_null_the_speed_only_if_they_are_most(
    tmp_path, odd, reason, count
):
    point = judged(tmp_path, [odd] * count + [Habits()] * (10 - count), goodput=GoodputSpec(tpot_ms=25))

    assert (point.valid, point.requests, point.untimed_answers) == (True, counts(10, 10), count)
    assert point.output_tokens_per_second == pytest.approx(1280 / point.duration_seconds)
    if count == 5:
        assert (point.user_tokens_per_second_p99, point.good_percent, point.null_metrics) == (50, 100, {})
    else:
        assert (point.user_tokens_per_second_p50, point.tpot_ms_p99, point.good_percent) == (None, None, None)
        assert reason in point.null_metrics["userTokensPerSecondP50"]
        assert point.null_metrics["goodPercent"] == point.null_metrics["tpotMsP99"]


@pytest.mark.parametrize("reason", ["abort", "ABORTED", "cancelled", "error", "content_filter", None])
def test_an_answer_is_complete_only_if_the_stream_says_that_it_ended_well(tmp_path, reason):
    good, bad = Habits(ends_after=40, finish_reason="stop"), Habits(ends_after=4, finish_reason=reason)

    point = judged(tmp_path, [good, good, bad] * 8, forced=False)

    assert (point.valid, point.requests) == (False, counts(24, 16, cut_short=8))
    assert (reason or "without a finish reason").lower() in point.problems[0]


def test_reasoning_is_not_counted_twice_where_that_happens_to_fill_the_limit(tmp_path):
    point = judged(tmp_path, [Habits(ends_after=100, thought=28, finish_reason="stop")], forced=False)

    assert point.output_tokens == 100


def test_an_answer_of_the_full_length_without_a_finish_reason_is_cut_short(tmp_path):
    assert judged(tmp_path, [Habits(finish_reason=None)] * 3).requests == counts(3, 0, cut_short=3)


@pytest.mark.parametrize(
    ("habits", "silent"),
    [
        (Habits(role_first=True), 0),
        (Habits(markers=(0, 1, 2, 5), thought=40, per_chunk=(1, 4), sends_empty=True), 3),
        (Habits(thought=40, thought_field=None), 0),
        (Habits(thought=40, thought_field=None, thought_usage="apart"), 0),
        (Habits(thought=40, thought_field=None, thought_usage=None), 8),
    ],
)
def test_the_trial_counts_the_first_tokens_that_are_neither_streamed_nor_reported(habits, silent):
    assert tried(habits) == silent


def test_the_trial_finds_hidden_reasoning_that_only_the_workloads_system_prompt_turns_on(tmp_path):
    messages = [{"role": "system", "content": "Think first."}, {"role": "user", "content": "Hi"}]
    (tmp_path / "chats").write_text(json.dumps({"messages": messages}))
    hiding = Habits(thought=40, thought_field=None, thought_usage=None)

    assert tried(Habits(), tmp_path / "chats", when_instructed=hiding) == 8


@pytest.mark.parametrize(
    "error",
    [
        {"error": {"message": "Past the end."}},
        {"error": "Past the end."},
        {"object": "error", "message": "Past the end."},
    ],
)
@pytest.mark.parametrize("forced", [True, False])
def test_an_error_inside_a_stream_fails_the_request_with_its_message(tmp_path, error, forced):
    point = judged(tmp_path, [Habits(ends_after=40, error=error)] * 8, forced=forced)

    assert point.requests == counts(8, 0, failed=8)
    assert "(Past the end.)" in point.problems[0]
    assert ("forceLength" in " ".join(point.problems)) == forced


def test_an_answer_far_over_its_limit_is_not_what_was_asked_for(tmp_path):
    records = one_by_one([Habits(asked=200)] * 2)
    records[0]["metadata"]["dynorig"]["asked_tokens"] = 64

    point = judge(write_export(tmp_path, records, seconds=99), gpus=1)

    assert "1 longer than asked (200 tokens for a limit of 64)" in point.problems[0]


@pytest.mark.parametrize(
    ("planned", "counted", "failed"),
    [
        ([4000] * 4, [512] * 4, 4),
        ([None] * 4, [512, 2700, 2700, 2700], 1),
        ([4000] * 4, [3500] * 4, 4),
        ([4000, 4100, 4200, 4300, 5000], [4010, 4110, 4210, 4310, 4400], 1),
        ([4000] * 4, [4010, 4010, 4011, 4009], 0),
        ([4000] * 4, [2700, 2650, 2810, 2733], 0),
    ],
    ids=["far", "real text", "at a window", "one row of a trace", "a template", "another tokenizer"],
)
def test_a_prompt_that_the_server_truncates_fails(tmp_path, planned, counted, failed):
    habits = [Habits(asked=8, prompt_words=2700, counted_prompt=count) for count in counted]

    point = judged(tmp_path, habits, prompts=PromptPlan(tokens_by_row=dict(enumerate(planned))))

    assert (point.requests.failed, point.valid) == (failed, not failed)
    assert ("truncated prompt" in " ".join(point.problems)) == bool(failed)


@pytest.mark.parametrize(
    ("words", "is_planned", "context", "excused"),
    [
        (1000, True, 32768, False),
        (3000, True, 4096, False),
        (4000, True, 4096, True),
        (1500, False, 4096, False),
        (3000, False, 4096, True),
        (3000, True, None, True),
        (300, True, None, False),
    ],
)
def test_a_rejection_as_too_long_is_excused_unless_the_row_clearly_fits(tmp_path, words, is_planned, context, excused):
    habits = [Habits(), Habits(), Habits(prompt_words=words, rejection=TOO_LONG)] * 8
    lengths = {row: each.prompt_words for row, each in enumerate(habits) if is_planned}

    point = judged(tmp_path, habits, prompts=PromptPlan(context, tokens_by_row=lengths))

    assert (point.valid, point.requests) == (excused, counts(24, 16, too_long=8 * excused, failed=8 * (not excused)))


@pytest.mark.parametrize(
    ("before", "names", "valid"),
    [(None, "aaab", False), ("a", "bbbb", False), ("a", "aaaa", True), (None, ["b", "", "b"], True)],
)
def test_one_model_must_answer_within_a_point_and_from_point_to_point(tmp_path, before, names, valid):
    point = judged(tmp_path, [Habits(asked=8, model=name) for name in names], served_model=before)

    assert point.problems == ([] if valid else ["The model changed: the server answered as 'a', and then as 'b'."])


@pytest.mark.parametrize("words", [(" word",), PROSE], ids=["one word", "prose"])
@pytest.mark.parametrize("sends_empty", [True, False])
def test_speculation_parsers_held_answers_and_long_rows_together_keep_the_headline(tmp_path, words, sends_empty):
    usual = Habits(per_chunk=(1, 4), words=words, markers=(0, 40, 41, 127), thought=40, sends_empty=sends_empty)
    habits = [replace(usual, buffer_events=HELD)] * 10 + [Habits(prompt_words=9000, rejection=TOO_LONG)] * 4
    habits += [usual] * 86
    random.Random(0).shuffle(habits)

    point = judged(tmp_path, habits, prompts=PromptPlan(8192))

    assert (point.valid, point.requests, point.untimed_answers) == (True, counts(100, 96, too_long=4), 10)
    assert point.output_tokens_per_second_per_gpu == pytest.approx(128 / 2.64, rel=0.001)
    assert point.user_tokens_per_second_p50 == pytest.approx(50, rel=0.025)
    assert point.ttft_ms_p50 == 140  # The median first chunk with text ends at the third token.


@st.composite
def any_habits(draw):
    def sometimes(values, usual):
        return draw(values) if draw(st.integers(0, 2)) == 0 else usual

    asked = draw(st.integers(64, 300))
    thought_field = draw(st.sampled_from(["reasoning", "reasoning_content", None]))
    thought_usage = draw(st.sampled_from(["within", "apart", None]))
    per_chunk = sometimes(st.sampled_from([(1, 4), (2, 2), (3, 8), (20, 20)]), (1, 1))
    ending = sometimes(st.sampled_from(["stop", "stop", "stop", "abort", "error"]), "length")
    return Habits(
        asked=asked,
        ends_after=None if ending == "length" else draw(st.integers(48, asked - 1)),
        finish_reason=ending,
        error={"error": {"message": "Out of memory."}} if ending == "error" else None,
        step_ms=draw(st.sampled_from([4, 20, 50])),
        per_chunk=per_chunk,
        markers=tuple(sometimes(st.sets(st.integers(0, asked), max_size=6), ())),
        silent_from=sometimes(st.integers(1, asked), None),
        sends_empty=draw(st.booleans()),
        thought=sometimes(st.integers(1, asked), 0),
        thought_field=thought_field,
        thought_usage=thought_usage,
        words=draw(st.sampled_from([(" word",), PROSE])),
        buffer_events=sometimes(st.sampled_from([2, 10, 80, HELD]), 1),
        role_first=draw(st.booleans()),
    )


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(any_habits(), min_size=1, max_size=3), st.integers(0, 99))
def test_no_valid_point_has_a_metric_over_five_percent_from_the_truth(kinds, seed):
    habits = [replace(each, step_ms=kinds[0].step_ms) for each in kinds] * 2
    with tempfile.TemporaryDirectory() as folder:
        point = judged(folder, habits, forced=False, seed=seed)

    assert point.valid == all(each.finish_reason in ("stop", "length") for each in habits), point.problems
    if not point.valid:
        return
    step, records = kinds[0].step_ms, one_by_one(habits, seed)
    firsts = [each["metrics"]["time_to_first_token"]["value"] for each in records if each["metrics"]]
    latencies = [100 + (each.tokens - 1) * step for each in habits]
    seconds = sum(latencies) / 1000
    truth = {
        "output_tokens_per_second": sum(each.tokens for each in habits) / seconds,
        "prefill_tokens_per_second": 1000 * len(habits) / seconds,
        "requests_per_second": len(habits) / seconds,
    }
    assert {name: getattr(point, name) for name in truth} == pytest.approx(truth, rel=0.05)
    event("with a speed" if point.tpot_ms_p50 else "without a speed")
    for rank in (50, 95, 99):
        timings = {
            "user_tokens_per_second": 1000 / step,
            "tpot_ms": step,
            "ttft_ms": percentile(sorted(firsts or [0]), rank),
            "e2e_ms": percentile(sorted(latencies), rank),
        }
        for name, value in timings.items():
            key = f"{name}_p{rank}"
            if type(point).model_fields[key].alias not in point.null_metrics:
                assert getattr(point, key) == pytest.approx(value, rel=0.05), key


@given(st.sampled_from(["choices", "usage", "error", "model", "delta", "tool_calls", "finish_reason"]), ANY_JSON)
def test_the_hook_describes_whatever_a_server_sends(key, value):
    odd = {"choices": [{"delta": {key: value}, key: value}], key: value}
    last = {"choices": [{"delta": {"content": " word"}}]}

    assert describe_stream([(1, value), (2, odd), (3, last)])["sizes"][-1] == 1


def test_a_prompt_with_an_image_has_no_size_to_estimate_its_tokens_from():
    content = [{"type": "text", "text": " word" * 100}, {"type": "image_url", "image_url": {"url": "data:"}}]

    described = describe_prompt({"messages": [{"role": "user", "content": content}], "max_completion_tokens": 5})

    assert described == {"asked_tokens": 5, "prompt_bytes": None, "fewest_prompt_tokens": 90}


def test_a_traces_rows_are_the_plan_of_its_prompts_unless_they_have_names(tmp_path):
    def plan(*rows):
        (tmp_path / "rows").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        staged = StagedWorkload(path=str(tmp_path / "rows"), sha256="", rows=len(rows), conversations=len(rows))
        return prompt_plan(job_input(workload={"kind": "trace"}).model_copy(update={"workload": staged}))

    assert plan({"input_length": 7}, {"input_length": 9}) == PromptPlan(4096, tokens_by_row={0: 7, 1: 9})
    assert plan({"input_length": 7}, {"input_length": 9, "session_id": "a"}) == PromptPlan(4096)


@pytest.mark.parametrize("forced", [True, False])
def test_force_length_decides_whether_ignore_eos_is_sent(forced):
    command = point_command(job_input(workload=FIXED | {"forceLength": forced}), 1)

    assert ("ignore_eos:true" in command.arguments) == forced
