"""Asks the staged questions through AIPerf's accuracy mode, and scores them from its per-request records."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dynorig_perf.errors import InputError, RunError
from dynorig_perf.export import RECORDS, read_requests
from dynorig_perf.job.inputs import BenchmarkInput, StagedQuestions
from dynorig_perf.quality import Accuracy, wilson_interval
from dynorig_perf.records import Outcome
from dynorig_perf.runner.aiperf_command import AiperfCommand, aiperf_command
from dynorig_perf.runner.aiperf_hooks import QUESTIONS_VARIABLE
from dynorig_perf.runner.result_writer import ResultWriter
from dynorig_perf.specs import AccuracySpec
from dynorig_perf.workloads.questions import GSM8K_SHA256, MARK, output_tokens

_INSTRUCTION = f"Work out the answer. End your reply with a line that has only `{MARK} ` and the final answer."


class _Grade(NamedTuple):
    """Of a request that completed."""

    correct: bool
    unparsed: bool
    truncated: bool


@dataclass(frozen=True)
class AccuracyCheck:
    job: BenchmarkInput
    spec: AccuracySpec
    questions: StagedQuestions
    name: str = "accuracy"

    @property
    def requests(self) -> int:
        return self.questions.rows

    @property
    def _output_tokens(self) -> int:
        return output_tokens(self.spec, self.job.endpoint.context_length)

    def command(self) -> AiperfCommand:
        limit = "max_completion_tokens" if self.job.endpoint.abilities.max_completion_tokens else "max_tokens"
        flags: dict[str, object] = {
            "accuracy-benchmark": "gsm8k",
            "accuracy-system-prompt": _INSTRUCTION,
            "accuracy-verbose": True,  # Logs each grade with the start of the reply.
            # The task's own limit of 256 tokens cuts most chat models short.
            "extra-inputs": json.dumps({"temperature": 0, limit: self._output_tokens}),
        }
        pace: dict[str, object] = {"concurrency": min(self.spec.concurrency, self.requests)}
        command = aiperf_command(self.job, pace, self.requests, 0, flags)
        # AIPerf writes each request's grade only in developer mode. Its own total leaves out failed requests.
        command.env.update(AIPERF_DEV_MODE="1", AIPERF_DEV_SHOW_INTERNAL_METRICS="1")
        command.env[QUESTIONS_VARIABLE] = self.questions.path
        return command

    def judge(self, folder: Path, writer: ResultWriter) -> str:
        """Records the score and returns it in words. Raises RunError if it makes the run invalid."""
        grades, errors = self._read(folder / RECORDS)
        total, limit = self.requests, self.job.benchmark.max_failed_percent
        if len(errors) * 100 > limit * total:
            raise RunError(
                f"The accuracy is not known: {len(errors):,} of {total:,} questions failed or were cut short, over "
                f"{limit:g}%. The first error: {errors[0][:300]}"
            )
        correct = sum(grade.correct for grade in grades)
        low, high = wilson_interval(correct, total)
        is_gsm8k = self.questions.source_sha256 == GSM8K_SHA256 or (self.spec.task and writer.result.simulated)
        is_judged = self.spec.min is not None and not writer.result.simulated
        accuracy = Accuracy(
            task="gsm8k" if is_gsm8k else "custom",
            sha256=self.questions.sha256,
            score=correct / total,
            low=low,
            high=high,
            correct=correct,
            total=total,
            unparsed=sum(grade.unparsed for grade in grades),
            failed=len(errors),
            truncated=sum(grade.truncated for grade in grades),
            min=self.spec.min,
            met=correct / total >= (self.spec.min or 0) if is_judged else None,
            folder=folder.name,
        )
        writer.update(accuracy=accuracy)
        if writer.result.simulated:
            return f"Accuracy: not judged, because mock workers produce random text. {total:,} questions were asked."
        if self.spec.task and not is_gsm8k:
            writer.add_note("benchmark.accuracy.source is not the published GSM8K file, so the task is called custom.")
        if accuracy.truncated:
            writer.add_note(
                f"{accuracy.truncated:,} of {total:,} answers reached the limit of {self._output_tokens:,} tokens, "
                "which lowers the accuracy. Raise benchmark.accuracy.outputTokens."
            )
        score = f"{accuracy.score:.1%} ({correct:,} of {total:,}; 95% interval {low:.1%} to {high:.1%})"
        if accuracy.met is False:
            raise RunError(
                f"The accuracy is {score}, below the benchmark.accuracy.min of {self.spec.min:.1%}. "
                f"{folder.name}/console.log has the grade of each reply."
            )
        return f"Accuracy: {score}, {accuracy.unparsed:,} unparsed"

    def _read(self, records: Path) -> tuple[list[_Grade], list[str]]:
        """The grades, and an error for each request that has none. Every question must have exactly one record."""
        try:
            requests = list(read_requests(records, None))
        except InputError as error:
            raise RunError(f"The accuracy is not known. {error}") from None
        with records.open(encoding="utf-8") as file:
            rows = [json.loads(line) for line in file if line.strip()]
        if sorted(row["metadata"]["session_num"] for row in rows) != list(range(self.requests)):
            raise RunError(
                f"The accuracy is not known: AIPerf's {len(rows):,} records are not one for each of the "
                f"{self.requests:,} questions. See {records.parent.name}/console.log."
            )
        grades, errors = [], []
        for request, row in zip(requests, rows, strict=True):
            values = {name: metric["value"] for name, metric in (row.get("metrics") or {}).items()}
            if request.outcome is not Outcome.COMPLETE:
                errors.append(f"{request.error} {request.message}".strip() or "the stream was cut short")
            elif "accuracy.correct" not in values:
                errors.append("AIPerf recorded no grade. Use AIPerf 0.11.0.")
            else:
                truncated = request.output_tokens >= self._output_tokens
                grades.append(_Grade(bool(values["accuracy.correct"]), bool(values["accuracy.unparsed"]), truncated))
        return grades, errors
