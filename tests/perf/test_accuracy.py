import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.errors import InputError, RunError
from dynorig_perf.job.stage import stage, stage_questions
from dynorig_perf.quality import wilson_interval
from dynorig_perf.runner.accuracy import AccuracyCheck
from dynorig_perf.runner.aiperf_hooks import grade_text
from dynorig_perf.runner.result_writer import ResultWriter
from dynorig_perf.specs import AccuracySpec
from tests.perf.test_job_benchmark import job_input
from tests.perf.test_workloads import lines

ROWS = [
    {"question": "How many GPUs are in 125 nodes of 8?", "answer": "125 x 8 = 1000\n#### 1,000"},
    {"question": "What is 6 x 7?", "answer": 42},
    {"question": "Which city is the capital of Colombia?", "answer": "Bogotá", "topic": "geography"},
]
RECORD = json.loads((Path(__file__).parent / "fixtures/accuracy-record.json").read_text())
"""From AIPerf 0.11.0, for a correct answer."""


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
    assert grade_text(reply, "New York")[1:] == (correct, unparsed)


def test_the_interval_matches_published_values():
    # Newcombe (1998), Statistics in Medicine 17, method 3.
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@given(st.integers(1, 100_000).flatmap(lambda total: st.tuples(st.integers(0, total), st.just(total))))
def test_the_interval_contains_the_score(counts):
    low, high = wilson_interval(*counts)

    assert 0 <= low <= counts[0] / counts[1] <= high <= 1


def record(number, correct=1, tokens=5, **extra):
    metrics = {"accuracy.correct": correct, "output_sequence_length": tokens, "usage_completion_tokens": tokens}
    metrics = RECORD["metrics"] | {name: {"value": value, "unit": ""} for name, value in metrics.items()}
    return {
        "metadata": RECORD["metadata"] | {"session_num": number, "x_request_id": str(number)},
        "metrics": metrics,
        **extra,
    }


@pytest.fixture
def judge(tmp_path):
    """Judges records of ten questions. The result is left on the function."""

    def judge(records, *, simulated=False, max_failed=1, **settings):
        questions = staged(tmp_path, lines(ROWS[:1] * 10))
        job = job_input(accuracy=settings, maxFailedPercent=max_failed)
        judge.writer = ResultWriter(job, tmp_path, print, "run")
        judge.writer.note_simulated(simulated)
        (tmp_path / "profile_export.jsonl").write_text(lines(records))
        AccuracyCheck(job, job.benchmark.accuracy, questions).judge(tmp_path, judge.writer)
        return judge.writer.result

    return judge


def test_a_score_at_min_passes_and_one_below_it_fails_but_is_recorded(judge):
    records = [record(number, correct=number < 7) for number in range(10)]
    assert judge(records, min=0.7).accuracy.met is True

    with pytest.raises(RunError, match=r"70.0% \(7 of 10; 95% interval 39.7% to 89.2%\), below"):
        judge(records, min=0.71)
    assert judge.writer.result.accuracy.met is False


def test_mock_workers_are_not_held_to_min(judge):
    assert judge([record(number, correct=0) for number in range(10)], simulated=True, min=0.9).accuracy.met is None


def test_a_failed_request_counts_as_wrong_and_too_many_leave_no_score(judge):
    records = [*map(record, range(9)), record(9, error={"code": 500, "type": "Error", "message": "The engine died."})]
    accuracy = judge(records, max_failed=10).accuracy
    assert (accuracy.score, accuracy.failed) == (0.9, 1)

    with pytest.raises(RunError, match=r"1 of 10 questions failed.*The engine died"):
        judge(records)
    assert judge.writer.result.accuracy is None


@pytest.mark.parametrize("numbers", [range(9), [*range(9), 8], [*range(10), 9]], ids=["lost", "swapped", "repeated"])
def test_every_question_needs_exactly_one_record(judge, numbers):
    with pytest.raises(RunError, match="not one for each of the 10 questions"):
        judge([record(number) for number in numbers])


def test_answers_that_reach_the_limit_are_counted_and_noted(judge):
    result = judge([record(number, tokens=60 + number // 2) for number in range(10)], outputTokens=64)

    assert result.accuracy.truncated == 2
    assert "Raise benchmark.accuracy.outputTokens" in result.notes[0]


def test_other_questions_are_never_called_gsm8k(judge):
    result = judge([record(number) for number in range(10)], task="gsm8k")

    assert result.accuracy.task == "custom"
    assert "not the published GSM8K file" in result.notes[0]
