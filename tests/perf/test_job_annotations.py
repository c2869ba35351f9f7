import json
import re

from hypothesis import given
from hypothesis import strategies as st

from dynorig_perf.job.inputs import BenchmarkInput, as_annotations, from_annotations, parse_downward_file
from tests.perf.test_job_benchmark import job_input

KEYS = st.sampled_from(["a", "ttftMsP50", "long" * 8, "0", "a.b", "with space", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=12,
)


def as_the_job_reads(annotations):
    others = {"example.com/note": "a=b"}
    text = "\n".join(f"{name}={json.dumps(value)}" for name, value in sorted((annotations | others).items()))
    return from_annotations(parse_downward_file(text))


@given(VALUES)
def test_any_value_arrives_whole_under_names_that_kubernetes_accepts(value):
    annotations = as_annotations({"setting": value})

    assert as_the_job_reads(annotations) == {"setting": value}
    assert all(re.fullmatch(r"input\.dynorig\.io/[a-z][A-Za-z0-9.]{0,61}[A-Za-z0-9]", name) for name in annotations)


def test_a_changed_setting_changes_one_annotation_which_names_it():
    wanted = job_input(repeats=3)
    before, after = (as_annotations(each.model_dump(mode="json")) for each in (job_input(), wanted))

    assert after.items() - before.items() == {("input.dynorig.io/benchmark.repeats", "3")}
    assert BenchmarkInput.model_validate(as_the_job_reads(after)) == wanted
