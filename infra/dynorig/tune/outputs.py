"""What a search shows and leaves: the table of trials, `best.yaml` and `report.html`."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dynorig.clusters import kind_of
from dynorig.config.plan import Recipe
from dynorig.config.stack_file import STACK_LINE
from dynorig.config.yaml_text import dump_yaml
from dynorig.tune.prepare import PreparedSearch
from dynorig.tune.trials import Stage, Trial, Tuning, baseline_deployments, screened_baseline
from dynorig.tune.variants import as_sets
from dynorig_perf import store
from dynorig_perf.atomic import write_atomically
from dynorig_perf.errors import InputError
from dynorig_perf.report import files
from dynorig_perf.report.builder import Row, Table, build
from dynorig_perf.report.runs import Run
from dynorig_perf.report.words import MISSING, number
from dynorig_perf.secrets import redact, redact_tree


def write(prepared: PreparedSearch, tuning: Tuning, folder: Path) -> None:
    if tuning.finished:  # Until then, an earlier attempt's winner stays.
        write_atomically(folder / "best.yaml", _best_recipe(prepared, tuning, folder))
    runs, compared = [], _compared(tuning)
    # The report gives each change from its first run.
    for place, trial in sorted(enumerate(tuning.trials, start=1), key=lambda pair: bool(pair[1].overrides)):
        if trial.folder and trial.share == 1 and (trial.stage, trial.pool) == compared:
            with suppress(InputError):  # The table still has the trial.
                name = f"{place}. {prepared.name_of(trial.overrides)} ({trial.stage})"
                runs.append(Run(name, store.load(folder / trial.folder), folder / trial.folder))
    if runs or any(trial.measured for trial in tuning.trials):
        files.write(folder / "report.html", runs, [trials_table(prepared, tuning)], redact(tuning.conclusion))


def outcome(trial: Trial, trials: Sequence[Trial]) -> str:
    if not (measured := trial.measured):
        return f"{trial.status}. {_first_line(trial.reason)}"
    unit = "tok/s/GPU" if measured.output_tokens_per_second_per_gpu else "tok/s"
    marks = [" (simulated)" * measured.simulated, measured.shortfall and f", {measured.shortfall}"]
    figure = f"{measured.score:,.1f} {unit}"
    if trial.share < 1:
        lead = _against_baseline(measured.score, trial, trials)
        figure = "measured on a slice" if lead == MISSING else f"{lead} on a slice"
    return f"{figure}{''.join(marks)}"


def trials_table(prepared: PreparedSearch, tuning: Tuning, *, narrow: bool = False) -> Table:
    """`narrow` leaves out the rounds and the minutes, so that it fits 80 columns."""
    unit = "tok/s/GPU" if prepared.plan.gpus else "tok/s"
    rows, reasons = [], []
    has_pools = len({trial.pool for trial in tuning.trials if trial.stage}) > 1
    for place, trial in enumerate(tuning.trials, start=1):
        measured, predicted = trial.measured, trial.predicted
        status = trial.status if not measured else "\n".join(filter(None, [trial.stage, measured.shortfall]))
        score = measured.score if measured else None
        expected = predicted.calibrated_tokens_per_second_per_gpu if predicted else None
        figures = {
            "Predicted gain": _against_baseline(expected, trial, tuning.trials),
            "Screening gain": _against_baseline(score, trial, tuning.trials),
            f"Measured {unit}": number(score if trial.share == 1 else None),
            "Load": ", ".join(f"{value:g}" for value in measured.load.values()) if measured else MISSING,
        }
        if not narrow:
            figures["Minutes"] = number(trial.gpu_held_seconds / 60 if trial.stage else None)
        labels = {"Variant": f"{place}. {prepared.name_of(trial.overrides)}", "Trial": status}
        if prepared.slices and not narrow:
            labels["Round"] = str(trial.round or MISSING)
        if has_pools:
            labels["Pool"] = str(trial.pool) if trial.stage else MISSING
        rows.append(Row(labels, figures, kind="plain" if measured or not trial.stage else "invalid"))
        if trial.reason:
            reasons.append(f"{place}: {_first_line(trial.reason)}")
        reasons += [f"{place}: {text}" for text in (measured.small_samples if measured else ())]
    cost = f", ${tuning.cost_usd:,.2f}" if tuning.cost_usd else ""
    notes = [*reasons, *tuning.notes]
    notes.append("Predicted and screening gains only rank the variants. Quote the confirmation.")
    if has_pools:
        notes.append("The search was resumed. Each variant is compared only with the baseline on its own pool.")
    if tuning.noise_percent:
        deployments = sum(map(len, baseline_deployments(tuning.trials).values()))
        notes.append(
            f"The noise of {tuning.noise_percent:.1f}% is the gain that chance can explain, judging by {deployments}"
            " separate deployments of the baseline."
        )
    held = " of GPU time" if prepared.plan.gpus else ""
    notes.append(f"The trials took {tuning.gpu_held_seconds / 60:,.1f} min{held}{cost}.")
    return build("Trials", rows, "simulated" if tuning.simulated else "", redact_tree([*notes, tuning.conclusion]))


def _compared(tuning: Tuning) -> tuple[Stage | None, int]:
    """The stage and the pool whose results the report compares. Others had another workload or other GPUs."""
    measured = [(trial.overrides, (trial.stage, trial.pool)) for trial in tuning.trials if trial.measured]
    places = [place for overrides, place in measured if not overrides and (tuning.best.overrides, place) in measured]
    latest = max((trial.pool for trial in tuning.trials), default=0)
    return max(places, key=lambda place: (place[0] == "confirmation", place[1]), default=("screening", latest))


def _best_recipe(prepared: PreparedSearch, tuning: Tuning, folder: Path) -> str:
    """A recipe that extends nothing, so that a later change of the original cannot change it."""
    plan = prepared.plan_with(tuning.best.overrides, prepared.load_overrides(tuning.best.load))
    recipe = plan.model_dump(mode="json", include=set(Recipe.model_fields) - {"tune", "parked"}, exclude_unset=True)
    for section, key in ((recipe["benchmark"]["workload"], "source"), (recipe["serving"], "manifest")):
        if Path(section.get(key) or "").is_absolute():
            section[key] = os.path.relpath(section[key], folder.absolute())
    if (published := recipe.get("published", {})).get("points") and (plan.overrides or tuning.best.overrides):
        published["note"] = f"These rows were published for the untuned recipe. {published.get('note', '')}".strip()
        published["changed"] = sorted({*plan.published.changed, *plan.overrides, *tuning.best.overrides})
    if plan.overrides or tuning.best.overrides:  # The original's words may no longer hold, such as its number of GPUs.
        recipe["description"] = f"Tuned from {plan.stack}."
    header = [
        f"Tuned from {plan.stack}{' on mock workers (simulated)' if tuning.simulated else ''}.",
        tuning.conclusion,
        f"{STACK_LINE}{plan.stack}-best",
    ]
    if plan.region and kind_of(plan).rents_nodes:
        header.append(f"A recipe names no region. To run it where it was measured, add --set aws:region={plan.region}.")
    if kind_of(plan).simulated and tuning.best.overrides:
        flags = shlex.join(word for each in as_sets(tuning.best.overrides) for word in ("--set", each))
        header.append(f"This recipe runs only on the sandbox. Elsewhere, run the original with: {flags}")
    comment = "".join(f"# {line}\n" for line in "\n".join(header).splitlines())
    return redact(comment) + dump_yaml(redact_tree(recipe), allow_unicode=True)


def _against_baseline(score: float | None, trial: Trial, trials: Sequence[Trial]) -> str:
    """A variant's screening against the mean of the baseline's on its pool."""
    reference = screened_baseline(trials, trial.pool if trial.stage else None)
    if not (score and reference and trial.overrides) or trial.stage == "confirmation":
        return MISSING
    return f"{score / reference.score - 1:+.1%}"


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
