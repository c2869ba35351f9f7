import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynorig_components._component import as_job_input
from dynorig_components.manifests.jobs import job_code
from dynorig_components.manifests.pods import literal


def as_the_kubelet_expands(text):
    return re.sub(r"\$\$|\$\(HF_TOKEN\)", lambda found: "$" if found[0] == "$$" else "the token", text)


@given(st.lists(st.sampled_from(["$", "$(HF_TOKEN)", "(", ")", "HF_TOKEN", "a"])).map("".join))
def test_users_text_reaches_a_container_as_typed(text):
    assert as_the_kubelet_expands(literal(text)) == text
    assert as_the_kubelet_expands(as_job_input(text)) == as_job_input(text)


@pytest.mark.parametrize("program", ["download", "stage", "benchmark", "guard"])
def test_a_job_gets_all_the_code_that_it_imports_and_fits_a_config_map(tmp_path, program):
    code = job_code(f"dynorig_perf.job.{program}")
    for path, source in code.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(source)
    script = f"import dynorig_perf.job.{program} as job; print(job.__file__)"

    loaded = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)

    assert loaded.stdout.startswith(str(tmp_path))
    assert sum(map(len, code.values())) < 500_000
    assert not [path for path in code if "report" in path]
