from datetime import UTC, datetime

from dynorig.measure.run import with_final_cost
from dynorig_perf.result import Phase, Provenance, Result, Timeline


def test_the_cost_leaves_out_the_time_in_which_aiperf_starts():
    phases = [Phase(name=name, started_at=datetime.now(UTC), seconds=10, gpu_held=True) for name in ("probes", "c1")]
    timeline, provenance = Timeline(gpu_held_seconds=50, phases=phases), Provenance(hourly_cost_usd=360)

    result = with_final_cost(
        Result(stack="s", run_id="r", simulated=False, valid=True, timeline=timeline, provenance=provenance)
    )

    assert (result.timeline.gpu_held_seconds, result.provenance.cost_usd) == (20, 2)
