"""Asks the staged questions, grades the replies and records the score."""

import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from dynorig_perf.client import Json, NoReplyError, ServerClient, in_background
from dynorig_perf.errors import RunError
from dynorig_perf.job.inputs import BenchmarkInput
from dynorig_perf.model import Record
from dynorig_perf.quality import Accuracy, wilson_interval
from dynorig_perf.records import GOOD_ENDINGS, error_line
from dynorig_perf.runner.result_writer import ResultWriter
from dynorig_perf.secrets import redact_error
from dynorig_perf.text import printable
from dynorig_perf.workloads.questions import GSM8K_SHA256, MARK, Question, grade, output_tokens, read_questions

_INSTRUCTION = f"Work out the answer. End your reply with a line that has only `{MARK} ` and the final answer."
_FOLDER = "accuracy"
_ANSWERS = f"{_FOLDER}/answers.jsonl"
_PROGRESS_SECONDS = 30


class _GradedReply(Record):
    """A line of `answers.jsonl`."""

    number: int
    question: str
    expected: str
    reply: str = ""
    correct: bool = False
    unparsed: bool = False
    truncated: bool = False
    error: str | None = None


class AccuracyCheck:
    def __init__(self, job: BenchmarkInput, writer: ResultWriter) -> None:
        assert job.benchmark.accuracy
        assert job.questions, "benchmark.accuracy is set, but no questions were staged"
        self._job, self._spec, self._staged, self._writer = job, job.benchmark.accuracy, job.questions, writer
        self._client = ServerClient.of(job.endpoint, post_seconds=job.benchmark.request_timeout_seconds)
        self._output_tokens = output_tokens(self._spec, job.endpoint.context_length)
        self._questions = read_questions(self._spec, Path(self._staged.path), "The staged question file")
        self._waiting = deque(enumerate(self._questions, 1))
        self._replies: list[_GradedReply] = []
        self._errors: list[str] = []

    def ask(self, tick: Callable[[], None]) -> None:
        """Calls `tick` while it waits. Stops early once too many requests have failed for a score."""
        writer, total, minutes = self._writer, len(self._questions), self._job.benchmark.timeout_minutes
        writer.log("Measuring accuracy")
        began = reported_at = time.time()
        askers = [in_background(self._ask_in_turn) for _ in range(min(self._spec.concurrency, total))]
        try:
            while not self._has_lost_too_many and not all(asker.done() for asker in askers):
                if time.time() > began + minutes * 60:
                    raise RunError(f"The questions took over {minutes} minutes. Raise benchmark.timeoutMinutes.")
                if time.time() > reported_at + _PROGRESS_SECONDS:
                    reported_at = time.time()
                    writer.log(f"{len(self._replies):,} of {total:,} questions are answered")
                tick()
        finally:
            self._waiting.clear()
            writer.add_phase("accuracy", None, began, time.time())
            replies = sorted(self._replies, key=lambda reply: reply.number)
            (writer.folder / _FOLDER).mkdir(exist_ok=True)
            (writer.folder / _ANSWERS).write_text("".join(f"{json.dumps(each.model_dump())}\n" for each in replies))
        for asker in askers:
            if asker.done():
                asker.result()  # Raises what the thread raised.

    def judge(self) -> str:
        """Records the score and returns it in words. Raises RunError if it makes the run invalid."""
        writer, replies, errors, total = self._writer, self._replies, self._errors, len(self._questions)
        if self._has_lost_too_many:
            raise RunError(
                f"The accuracy is not known: {len(errors):,} of {total:,} questions failed or were cut short, over "
                f"{self._job.benchmark.max_failed_percent:g}%. The first error: {errors[0]}"
            )
        correct = sum(each.correct for each in replies)
        low, high = wilson_interval(correct, total)
        is_gsm8k = self._staged.source_sha256 == GSM8K_SHA256 or (self._spec.task and writer.result.simulated)
        is_judged = self._spec.min is not None and not writer.result.simulated
        accuracy = Accuracy(
            task="gsm8k" if is_gsm8k else "custom",
            sha256=self._staged.sha256,
            score=correct / total,
            low=low,
            high=high,
            correct=correct,
            total=total,
            unparsed=sum(each.unparsed for each in replies),
            failed=len(errors),
            truncated=sum(each.truncated for each in replies),
            min=self._spec.min,
            met=correct / total >= (self._spec.min or 0) if is_judged else None,
            folder=_FOLDER,
        )
        writer.update(accuracy=accuracy)
        if writer.result.simulated:
            return f"Accuracy: not judged, because mock workers produce random text. {total:,} questions were asked."
        if self._spec.task and not is_gsm8k:
            writer.add_note("benchmark.accuracy.source is not the published GSM8K file, so the task is called custom.")
        if accuracy.truncated:
            writer.add_note(
                f"{accuracy.truncated:,} of {total:,} answers reached the limit of {self._output_tokens:,} tokens, "
                "which lowers the accuracy. Raise benchmark.accuracy.outputTokens."
            )
        score = f"{accuracy.score:.1%} ({correct:,} of {total:,}; 95% interval {low:.1%} to {high:.1%})"
        if accuracy.met is False:
            raise RunError(
                f"The accuracy is {score}, below the benchmark.accuracy.min of {self._spec.min:.1%}. "
                f"{_ANSWERS} has the grade of each reply."
            )
        return f"Accuracy: {score}, {accuracy.unparsed:,} unparsed"

    @property
    def _has_lost_too_many(self) -> bool:
        return len(self._errors) * 100 > self._job.benchmark.max_failed_percent * len(self._questions)

    def _ask_in_turn(self) -> None:
        while not self._has_lost_too_many:
            try:
                number, question = self._waiting.popleft()
            except IndexError:
                return
            outcome = self._ask_one(question)
            reply = _GradedReply(number=number, question=question.question, expected=question.answer, **outcome)
            self._replies.append(reply)
            if reply.error:
                self._errors.append(reply.error)

    def _ask_one(self, question: Question) -> Json:
        endpoint = self._job.endpoint
        messages = [
            {"role": "system", "content": _INSTRUCTION},
            {"role": "user", "content": f"Question: {question.question}\nAnswer:"},  # As lighteval asks GSM8K.
        ]
        body = {"model": endpoint.model, "messages": messages, "temperature": 0}
        try:
            answer = self._client.stream_chat(body | {endpoint.abilities.limit_field: self._output_tokens})
        except NoReplyError as error:
            return {"error": f"no complete reply ({error.reason})"}
        if answer.error is not None:
            message = printable(error_line(redact_error(answer.error)))
            return {"reply": answer.text, "error": f"HTTP {answer.reply.status} {message}"}
        if str(answer.finish_reason).lower() not in GOOD_ENDINGS:
            return {"reply": answer.text, "error": "the stream was cut short"}
        truncated = answer.finish_reason == "length"
        # The last line of a truncated reply may be the start of another answer, and an earlier one is only working.
        whole = answer.text.rpartition("\n")[0] if truncated else answer.text
        correct, unparsed = grade(whole, question.answer, question.question)
        correct &= not (truncated and unparsed)
        return {"reply": answer.text, "correct": correct, "unparsed": unparsed, "truncated": truncated}
