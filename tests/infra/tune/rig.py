"""A search with a table of true scores in place of GPUs."""

import itertools

from dynorig.tune.costs import Costs
from dynorig.tune.ranking import Candidate
from dynorig.tune.search import Search
from dynorig.tune.trials import Measurement, Prediction, Trial

BASE = {"events": False, "batch": 24, "tp": 1}
SPACE = [dict(zip(BASE, values, strict=True)) for values in itertools.product([False, True], [16, 24, 32], [1, 2])]


def model(events=1.3, tp=1.25):
    batch = {16: 0.85, 24: 1, 32: 1.1}
    return lambda each: 100 * events ** each["events"] * batch[each["batch"]] * tp ** (each["tp"] - 1)


class Rig:
    """A load takes 20 s, a screening 10 s and the full workload 80 s. A slice has 2 GPUs, or 4 with `tp` 2.

    `workers` names the keys that restart the workers. With no `gpus`, every round holds one variant.
    """

    def __init__(self, truth, predicted=None, *, unseen=(), limit=None, gpus=8, workers=tuple(BASE), slo=None):
        self.truth, self.limit, self.gpus, self.slo = truth, limit, gpus, slo
        self.asked, self.rounds = [], []
        self.full = self.fails = self.overruns = self.misses_slo = self.overloaded = lambda *_: None
        self.fields = lambda *_: {}
        predicted = model() if predicted is None else predicted

        def candidate(settings):
            changed = tuple(key for key in BASE if settings[key] != BASE[key])
            prediction = Prediction(output_tokens_per_second_per_gpu=predicted(settings)) if predicted else None
            same = next(at for at, each in enumerate(SPACE) if all(each[key] == settings[key] for key in workers))
            hidden = tuple(set(changed) & set(unseen))
            return Candidate(settings if changed else {}, changed, hidden, prediction, 2 * settings["tp"], same)

        self.baseline, self.challengers = candidate(BASE), [candidate(each) for each in SPACE if each != BASE]

    def search(self, trials=(), is_baseline_load=lambda _: True, **costs):
        known = Costs(limit=self.limit, screening=30, on_kept_workers=10, confirmation=100, full_requests=800, **costs)
        options = {"costs": known, "fits": self.fits, "slo": self.slo, "trials": trials}
        return Search(self.baseline, self.challengers, self.measure, is_baseline_load=is_baseline_load, **options)

    def fits(self, candidates):
        return sum(each.gpus for each in candidates) <= self.gpus

    def measure(self, round_):
        self.rounds.append(round_)
        seconds = (0 if round_.reuses_workers else 20) + (10 if round_.stage == "screening" else 80)
        return [self._trial(round_, each, seconds) for each in round_.candidates]

    def screened(self):
        return [settings for stage, settings in self.asked if stage == "screening" and settings != BASE]

    def confirmed(self):
        return [settings for stage, settings in self.asked if stage == "confirmation"]

    def _trial(self, round_, candidate, seconds):
        settings, screening = BASE | candidate.overrides, round_.stage == "screening"
        self.asked.append((round_.stage, settings))
        trial = {"overrides": candidate.overrides, "stage": round_.stage, "load": round_.load, "pool": round_.pool}
        trial |= {"round": round_.number, "kept_workers": round_.reuses_workers}
        trial["gpu_held_seconds"] = min(seconds, round_.limit_seconds or seconds) / len(round_.candidates)
        if self.fails(settings):
            return Trial(**trial, status="failed", reason="Out of memory.")
        if self.overruns(settings) or (round_.limit_seconds and seconds > round_.limit_seconds):
            return Trial(**trial, status="interrupted")
        misses, overloaded = self.misses_slo(settings, round_), self.overloaded(settings, round_)
        fields = {
            "output_tokens_per_second": (not screening and self.full(settings)) or self.truth(settings),
            "e2e_ms_p50": 9000 if misses or overloaded else 1000,
            "slo_met": not misses,
            "overloaded": bool(overloaded),
            "load": round_.load or {"concurrency": 64},
            "fallback_load": {"concurrency": 32},
            "point_seconds": 10 if screening else 80,
            "point_requests": 100 if screening else 800,
            "replay_seconds": 10 if screening else 80,
        }
        return Trial(**trial, status="measured", measured=Measurement(**fields | self.fields(settings, round_)))
