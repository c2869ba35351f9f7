import pytest

from dynorig_perf.report.runs import Run
from dynorig_perf.result import Load, Provenance, Published, Result

TOTAL_ONLY = Published(points=[{"concurrency": 8, "outputTokensPerSecond": 100}])


@pytest.mark.parametrize(
    ("published", "overrides", "expected"),
    [
        (TOTAL_ONLY, {}, 50),
        (TOTAL_ONLY, {"serving.workers": 2}, None),
        (TOTAL_ONLY, {"serving.prefill.workers": 1}, None),
        (TOTAL_ONLY.per_gpu(1), {}, 100),  # As `measure --like` stores it.
    ],
)
def test_a_published_total_is_divided_only_by_the_recipes_gpus(published, overrides, expected):
    provenance = Provenance(gpus=2, overrides=overrides)
    result = Result(stack="s", run_id="r", simulated=False, valid=True, published=published, provenance=provenance)

    assert Run("s", result).published[Load(8)][0].output_tokens_per_second_per_gpu == expected
