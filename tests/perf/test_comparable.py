"""Runs that did different work are never ranked, and a baseline refuses them."""

import pytest

from dynorig.config.load import load_plan
from dynorig_perf import store
from dynorig_perf.errors import InputError
from dynorig_perf.report import files, page
from dynorig_perf.report.answer import answer
from dynorig_perf.report.baseline import compare
from dynorig_perf.report.runs import name_runs, other_work
from dynorig_perf.result import Provenance
from dynorig_perf.specs import WorkloadSpec
from tests.perf.exports import counts, point, result
from tests.perf.test_reports import shown, squeezed
from tests.upgrade.releases import RELEASED

TRACE = {"kind": "trace", "source": "a.jsonl"}
FIXED = {"kind": "fixed", "requests": 100, "inputTokens": 1000, "outputTokens": 200}
CHATS = {"kind": "sharegpt", "source": "a.json"}


def did(workload, *, stack="s", rate=1000, sha="a", model="m", prompt=1000, output=200, capped=False, **ended):
    requests = counts(**{"planned": 100, "complete": 100} | ended)
    done = {"requests_per_second": 1, "prefill_tokens_per_second": prompt, "output_tokens": output * requests.complete}
    config = {"serving": {"model": model}, "benchmark": {"workload": workload}}
    origin = Provenance(gpus=1, config=config, workload_sha256=sha if workload.get("source") else None)
    return result(point(8, rate, requests=requests, capped=capped, **done), stack=stack, provenance=origin)


def capped_at(seconds, workload=TRACE, **fields):
    return did(workload | {"timeCapSeconds": seconds}, capped=True, **fields)


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        (did(FIXED | {"sharedPrefixTokens": 900}), did(FIXED), "workload.sharedPrefixTokens is 900 against unset"),
        (did(FIXED | {"requests": 50}), did(FIXED), "50 requests against 100"),
        (did(TRACE, planned=50, complete=50), did(TRACE), "50 requests against 100"),
        (did(CHATS | {"turns": "all"}), did(CHATS), "workload.turns"),
        (did(TRACE | {"keyOfALaterRelease": 0}), did(TRACE), "workload.keyOfALaterRelease"),
        (did(TRACE, sha="b"), did(TRACE), "the workload files differ"),
        (did(TRACE, complete=55, too_long=45), did(TRACE), "45 of 100 against 0 of 100"),
        (did(TRACE, complete=97, too_long=3), did(TRACE), "3 of 100 against 0 of 100"),
        (did(TRACE, complete=80, failed=20), did(TRACE), "20 of 100 against 0 of 100"),
        (did(FIXED, output=18), did(FIXED), "the mean output is 18 tokens against 200"),
        (capped_at(60, complete=40, output=18), capped_at(60, complete=70), "the mean output"),
        (capped_at(60, complete=30, too_long=25), capped_at(60, complete=70), "25 of 55 against 0 of 70"),
        (capped_at(60, complete=40), capped_at(600, complete=70), "the time cap is 60 s against 600 s"),
        (capped_at(60, complete=40), did(TRACE), "the time cap is 60 s against none"),
        (did({}, prompt=266), did(FIXED), "the mean input is 266 tokens against 1,000"),
    ],
)
def test_different_work_has_no_winner_and_fails_as_a_baseline(ours, theirs, reason):
    runs = name_runs([theirs, ours])

    found = answer(runs)

    assert found.sentence == "No winner: the runs did different work, so they are not ranked."
    assert other_work(*runs)
    with pytest.raises(InputError, match=reason):
        compare(runs[1:], runs[0], 5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (did(TRACE | {"source": "moved.jsonl", "sha256": "a"}), did(TRACE)),
        (did(TRACE | {"requests": 100, "blockTokens": 64, "timeCapSeconds": 900}), did(TRACE)),
        (did(WorkloadSpec(**FIXED).model_dump()), did(FIXED | {"sharedPrefixTokens": 0})),
        (did(TRACE, complete=99, failed=1), did(TRACE)),
        (did(CHATS, output=90, prompt=1200), did(CHATS)),
        (did(FIXED | {"forceLength": False}, output=90), did(FIXED | {"forceLength": False})),
        (capped_at(60, complete=30, too_long=2, output=140), capped_at(60, complete=80, too_long=3)),
        (did({}), did(FIXED)),
    ],
)
def test_the_same_work_is_comparable_however_it_is_written(ours, theirs):
    assert other_work(*name_runs([ours, theirs])) is None


def test_a_key_that_a_released_result_lacks_counts_as_its_default():
    old = store.load(RELEASED / "2441231" / "result.json")
    new = old.model_copy(deep=True)
    benchmark = new.provenance.config["benchmark"]
    benchmark["workload"] = WorkloadSpec(**benchmark["workload"]).model_dump()

    assert other_work(*name_runs([old, new])) is None


def test_the_odd_run_is_shown_apart_in_every_format_and_the_others_are_ranked():
    odd = did(FIXED | {"sharedPrefixTokens": 900}, stack="odd", rate=9000)
    results = [odd, *(did(FIXED, stack=name, rate=rate) for name, rate in [("slowest", 5), ("slow", 10), ("fast", 20)])]
    runs = name_runs(results)
    html = page.render(runs)

    assert answer(runs).sentence.startswith("fast has the highest throughput of the 3 ranked runs")
    for text in (squeezed(shown(*results)), files.as_markdown(runs), html):
        assert "odd did other work than slowest: workload.sharedPrefixTokens is 900" in text.partition("Not ranked")[2]
        assert "Change from odd" not in text
    assert "odd" not in html.partition('<ul class="legend">')[2].partition("</ul>")[0]


def test_an_export_does_not_join_two_runs_that_differ():
    found = answer(name_runs([did({}), did(FIXED), did(FIXED | {"sharedPrefixTokens": 900})]))

    assert found.compared == [0, 1]


def test_a_baseline_of_another_model_on_the_same_work_is_accepted_with_a_note():
    now, before = name_runs([did(FIXED, stack="now", model="new"), did(FIXED, model="old")])

    found = compare([now], before, 5)

    assert (found.failures, found.table.notes) == ([], ["now serves another model on the same work: new, against old."])


def test_the_dgx_spark_ladder_is_ranked_though_three_of_its_runs_end_at_the_cap():
    def as_published(stack):
        plan = load_plan(stack)
        (row,) = plan.published.points
        ended = {"planned": row.planned, "complete": row.complete, "capped": row.complete < row.planned}
        workload = plan.benchmark.workload.model_dump()
        return did(workload, stack=stack, model=stack, rate=row.output_tokens_per_second, **ended)

    ladder = ["dgx-spark-q4", "dgx-spark-fp8", "dgx-spark-nvfp4", "dgx-spark"]

    found = answer(name_runs([as_published(stack) for stack in ladder]))

    assert [row.cells[0] for row in found.table.rows] == ladder[::-1]
    assert found.sentence.startswith("dgx-spark has the highest throughput: 264.7")
