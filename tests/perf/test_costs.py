from datetime import UTC, datetime, timedelta

import pytest

from dynorig_perf.costs import finalize
from dynorig_perf.result import Phase, Provenance, Result, Timeline


def at(seconds):
    return datetime(2026, 12, 1, tzinfo=UTC) + timedelta(seconds=seconds)


PHASES = [
    Phase(name="model download", started_at=at(0), seconds=100, gpu_held=False),
    Phase(name="node start", started_at=at(100), seconds=100, gpu_held=True),
    Phase(name="point", started_at=at(500), seconds=50, gpu_held=True),
]
RESULT = Result(
    stack="s",
    run_id="r",
    simulated=False,
    valid=True,
    timeline=Timeline(phases=PHASES),
    provenance=Provenance(hourly_cost_usd=36),
)


@pytest.mark.parametrize(
    ("times", "seconds"),
    [({}, 150), ({"until": at(600)}, 500), ({"since": at(90), "until": at(600)}, 510)],
    ids=["someone else's server", "from the first phase on the GPUs", "from when the nodes began to bill"],
)
def test_the_cost_is_that_of_the_time_for_which_the_run_held_gpus(times, seconds):
    result = finalize(RESULT, **times)

    assert (result.timeline.gpu_held_seconds, result.provenance.cost_usd) == (seconds, seconds / 100)
    assert result.timeline.phases == PHASES


def test_a_run_that_takes_over_nodes_does_not_pay_for_their_start():
    so_far = finalize(RESULT, since=at(100), until=at(560), released=False)

    result = finalize(so_far, since=at(400), until=at(600))

    assert (so_far.timeline.gpus_released, result.timeline.gpus_released) == (False, True)
    assert (result.timeline.gpu_held_seconds, result.provenance.cost_usd) == (200, 2)
    assert [phase.name for phase in result.timeline.phases] == ["model download", "point"]
