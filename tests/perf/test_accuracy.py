import gzip
import json
import re
import threading
import time
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.stage import stage, stage_questions
from dynorig_perf.quality import wilson_interval
from dynorig_perf.runner.accuracy import AccuracyCheck
from dynorig_perf.runner.result_writer import ResultWriter
from dynorig_perf.specs import AccuracySpec
from dynorig_perf.workloads.questions import grade
from tests.perf.test_job_benchmark import job_input
from tests.perf.test_workloads import lines
from tests.scripted_model import scripted_model

ROWS = [
    {"question": "How many GPUs are in 125 nodes of 8?", "answer": "125 x 8 = 1000\n#### 1,000"},
    {"question": "What is 6 x 7?", "answer": 42},
    {"question": "Which city is the capital of Colombia?", "answer": "Bogotá", "topic": "geography"},
]


def staged(folder, content, **settings):
    (folder / "questions").write_bytes(content if isinstance(content, bytes) else content.encode())
    return stage_questions(AccuracySpec(source=str(folder / "questions"), **settings), folder, print)


def test_staging_keeps_only_the_final_answer_of_the_selected_rows(tmp_path):
    questions = staged(tmp_path, lines(ROWS), requests=2)

    assert [json.loads(line)["answer"] for line in Path(questions.path).read_text().splitlines()] == [
        "#### 1,000",
        "#### 42",
    ]


def test_the_job_stages_uploaded_questions_beside_a_workload_that_has_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "perf/workloads").mkdir(parents=True)
    (tmp_path / "upload").write_text(lines(ROWS))
    job = {"workload": {"kind": "fixed"}, "contextLength": 4096, "accuracy": {"source": str(tmp_path / "upload")}}

    questions = stage(json.dumps(job))["questions"]

    assert (questions["rows"], Path(questions["path"]).parent) == (3, tmp_path / "perf/workloads")


@pytest.mark.parametrize(
    "content",
    [
        lines(ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
        gzip.compress(lines(ROWS).encode()),
        lines(ROWS).replace('"question"', '"Question"').replace('"answer"', '"ANSWER "'),
    ],
    ids=["BOM and CRLF", "UTF-16 array", "gzip", "letter case"],
)
def test_a_file_as_people_save_it_gives_the_same_questions(tmp_path, content):
    assert staged(tmp_path, content).sha256 == staged(tmp_path, lines(ROWS)).sha256


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"question": "Why?"}', "line 4: the row has no `answer`"),
        ('{"question": " ", "answer": 1}', "line 4: `question` must be text"),
        ('{"question": "Why?", "answer": null}', "not null"),
        ('{"question": "Why?", "answer": NaN}', "not NaN"),
        ('{"question": "Why?", "answer": ["a", "b"]}', "must be text or a number"),
        ('{"question": "Why?", "answer": "First this.\\nThen that."}', "one line of text"),
        ('{"question": "Why?", "answer": "It follows. ####"}', "one line of text"),
        ('{"question": "Why?", "answer": 1, "Answer": 2}', "more than one `answer`"),
        ('{"Body": "A box has 6.", "Question": "How many?", "Answer": 6}', 'line 4: .* would not see "Body"'),
        ('{"question": "Which?", "choices": ["wood", "iron"], "answer": 1}', 'would not see "choices"'),
        ('{"question": "Which?", "A": "wood", "B": "iron", "answer": "B"}', 'would not see "A"'),
        ("question,answer", "line 4: expected a JSON object"),
    ],
)
def test_a_bad_row_is_rejected_by_line_even_if_it_would_not_be_asked(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        staged(tmp_path, lines(ROWS) + row, requests=1)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("\n", {}, "has no questions"),
        (lines(ROWS), {"requests": 4}, "Set it to 3 or less"),
        (lines(ROWS), {"sha256": "0" * 64}, "but benchmark.accuracy.sha256 is"),
    ],
)
def test_a_file_that_does_not_fit_the_settings_is_rejected(tmp_path, content, settings, message):
    with pytest.raises(InputError, match=message):
        staged(tmp_path, content, **settings)


@pytest.mark.parametrize(
    ("reply", "correct", "unparsed"),
    [
        ("#### Step 1\nNot Boston.\n#### **new  york**.\nHope that helps!", True, False),
        ("New York is big.\n#### Boston", False, False),
        ("#### New York State", False, False),
        ("It must be New York.", True, True),
        ("Not New York, but Boston.", False, True),
        ("Renew York", False, True),
        ("", False, True),
    ],
)
def test_a_text_answer_is_graded_by_its_last_line_whatever_its_case(reply, correct, unparsed):
    assert grade(reply, "New York") == (correct, unparsed)


@pytest.mark.parametrize(
    ("reply", "correct", "unparsed"),
    [
        ("#### 1. Multiply\n125 x 8\n#### 1000", True, False),
        ("#### **$1,000.00**.\nThat is 8 for each node.", True, False),
        ("Not 1000.\n#### 100", False, False),
        ("#### -1000", False, False),
        ("125 x 8 is 1,000.", True, True),
        ("#### Answer\nIt is 1000", True, True),
        ("1000, or rather 999", False, True),
        ("", False, True),
    ],
)
def test_a_number_is_graded_by_its_value(reply, correct, unparsed):
    assert grade(reply, "1,000") == (correct, unparsed)


@given(st.text(alphabet="#019,.-$ \na"), st.integers())
def test_only_the_last_marked_number_counts_whatever_precedes_it(working, number):
    assert grade(f"{working}\n#### {number:,}", str(number)) == (True, False)
    assert grade(f"{working}\n#### {number + 1}", str(number)) == (False, False)


@pytest.mark.parametrize(
    ("reply", "expected", "correct"),
    [
        ("#### 1/2", "1", False),
        ("#### 1/2", "0.5", True),
        ("#### .5", "5", False),
        ("#### 12 million", "12", False),
        ("#### 12", "12 million", False),
        ("#### $12 million", "$12", False),
        ("#### 12k", "12", False),
        ("#### 12 or 13", "12", False),
        ("#### 1,2", "12", False),
        ("#### 3:30", "30", False),
        ("#### 2^3", "2", False),
        ("#### x >= 12", "12", False),
        ("#### \u221212", "12", False),
        ("#### 12 cups", "12", True),
        ("#### 12 boxes", "12", False),
        ("#### 18", "$18", True),
        ("#### 18 dollars", "$18.00", True),
        ("#### €18", "$18", False),
        ("#### 50%", "50", True),
        ("#### 24", "24.0", True),
        ("#### 0.00001", "1e-05", True),
        ("#### $\\boxed{18}$", "18", True),
        ("#### **Final answer:** 18", "18", True),
        ("#### Answer\nParis", "Paris", True),
        ("It is not Paris", "Paris", False),
        ("#### It is not Paris", "Paris", False),
        ("I don't think it is Paris.", "Paris", False),
        ("London or Paris", "Paris", False),
        ("It is not London. It is Paris.", "Paris", True),
        ("It is less than 18", "18", False),
        ("The answer is 1/2", "2", False),
        ("#### " + "9" * 5000, "9", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_whole_answer_must_match(reply, expected, correct):
    assert grade(reply, expected, "How many cups are there?")[0] is correct


@settings(derandomize=True)
@given(
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "{}.00", "${:,}"]),
    st.sampled_from(["#### {}", "#### **{}**.", "So:\n####\n`{}`\nBye", "The answer is {}.", "#### \\boxed{{{}}}"]),
    st.sampled_from(["{}/7", "{} thousand", "{}1", "{} + 1", "not {}", "7 to {}", "{} or more", "{}e3", "1/{}"]),
)
def test_decoration_never_changes_a_grade_and_any_addition_to_the_answer_does(number, spelling, frame, addition):
    assume(abs(number) > 1)
    written = spelling.format(number)

    assert grade(frame.format(written), str(number))[0]
    assert grade(frame.format(number), written)[0]
    assert not grade(frame.format(addition.format(written)), str(number))[0]


def test_labels_and_empty_keys_beside_a_question_are_ignored(tmp_path):
    labelled = [row | {"ID": 1, "task_id": "a", "_note": "checked", "context": ""} for row in ROWS]

    assert staged(tmp_path, lines(labelled)).sha256 == staged(tmp_path, lines(ROWS)).sha256


def test_the_interval_matches_published_values():
    # Newcombe (1998), Statistics in Medicine 17, method 3.
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@given(st.integers(1, 100_000).flatmap(lambda total: st.tuples(st.integers(0, total), st.just(total))))
def test_the_interval_contains_the_score(counts):
    low, high = wilson_interval(*counts)

    assert 0 <= low <= counts[0] / counts[1] <= high <= 1


@pytest.fixture
def judge(tmp_path):
    """Asks ten questions, of which `answer` gets the number. The writer and the server are left on the function."""

    def judge(answer, *, fault=None, simulated=False, benchmark=(), endpoint=(), tick=None, **settings):
        questions = staged(tmp_path, lines([{"question": f"Say {n}.", "answer": n} for n in range(10)]))
        with scripted_model(fault, lambda prompt: answer(int(re.search(r"\d", prompt)[0]))) as judge.server:
            job = job_input(judge.server.url, accuracy=settings, endpoint=endpoint, **dict(benchmark))
            judge.writer = ResultWriter(job, tmp_path, print, "run")
            judge.writer.note_simulated(simulated)
            check = AccuracyCheck(job.model_copy(update={"questions": questions}), judge.writer)
            check.ask(tick or (lambda: time.sleep(0.01)))
        check.judge()
        return judge.writer.result

    return judge


def right(number):
    return f"#### {number}"


def saved_answers(folder):
    return [json.loads(line) for line in (folder / "accuracy/answers.jsonl").read_text().splitlines()]


def test_a_score_at_min_passes_and_one_below_it_fails_but_is_recorded(judge, tmp_path):
    assert judge(lambda number: right(min(number, 6)), min=0.7).accuracy.met is True

    with pytest.raises(RunError, match=r"70.0% \(7 of 10; 95% interval 39.7% to 89.2%\), below"):
        judge(lambda number: right(min(number, 6)), min=0.71)
    assert judge.writer.result.accuracy.met is False
    saved = [(row["expected"], row["reply"], row["correct"]) for row in saved_answers(tmp_path)]
    assert saved == [(str(number), right(min(number, 6)), number < 7) for number in range(10)]


def test_each_question_is_asked_once_at_the_set_concurrency_with_the_limit_that_the_server_knows(judge):
    together = threading.Barrier(5, timeout=20)

    def answer(number):
        assert len(judge.server.requests) <= (5 if number < 5 else 10)
        together.wait()
        return right(number)

    assert judge(answer, concurrency=5, endpoint={"abilities": {"maxCompletionTokens": False}}).accuracy.score == 1
    asked = sorted((body["messages"][1]["content"], body["max_tokens"]) for body in judge.server.requests)
    assert asked == [(f"Question: Say {number}.\nAnswer:", 2048) for number in range(10)]


def test_mock_workers_are_not_held_to_min(judge):
    assert judge(lambda _: "noise", simulated=True, min=0.9).accuracy.met is None


def test_a_failed_request_counts_as_wrong_and_too_many_leave_no_score(judge):
    def answer(number):
        return 500 if number == 3 else right(number)

    accuracy = judge(answer, benchmark={"maxFailedPercent": 10}).accuracy
    assert (accuracy.score, accuracy.failed) == (0.9, 1)

    with pytest.raises(RunError, match=r"1 of 10 questions failed.*HTTP 500 The engine failed"):
        judge(answer, concurrency=1)
    assert judge.writer.result.accuracy is None
    assert len(judge.server.requests) == 4


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("no finish reason", "the stream was cut short"),
        ("error in the stream", "worker died"),
        ("hangs up", "no complete reply"),
        ("echoes the key", r"HTTP 401 Incorrect key: Bearer \[key\]"),
    ],
)
def test_a_reply_that_did_not_end_well_is_not_graded(judge, tmp_path, fault, error):
    with pytest.raises(RunError, match=f"The accuracy is not known.*{error}"):
        judge(right, fault=fault, endpoint={"apiKey": {"value": "sk-marker"}})

    assert {row["correct"] for row in saved_answers(tmp_path)} == {False}
    assert "sk-marker" not in str(saved_answers(tmp_path))


def test_an_interrupt_does_not_wait_for_the_server_and_keeps_the_answers_so_far(judge, tmp_path):
    ended = threading.Event()

    def answer(number):
        return right(number) if number < 2 else str(ended.wait(60))

    def tick():
        if len(judge.server.requests) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        judge(answer, tick=tick, concurrency=1)
    ended.set()

    assert [row["number"] for row in saved_answers(tmp_path)] == [1, 2]


def test_answers_that_reach_the_limit_are_counted_and_noted(judge):
    result = judge(lambda number: "word " * (56 + number), outputTokens=64)

    assert result.accuracy.truncated == 2
    assert "Raise benchmark.accuracy.outputTokens" in result.notes[0]


def test_an_answer_that_the_limit_cut_off_is_not_correct(judge):
    result = judge(lambda number: "word " * 62 + f"#### {number} million", outputTokens=64)

    assert (result.accuracy.truncated, result.accuracy.correct) == (10, 0)


def test_other_questions_are_never_called_gsm8k(judge):
    result = judge(right, task="gsm8k")

    assert result.accuracy.task == "custom"
    assert "not the published GSM8K file" in result.notes[0]
