import re
from pathlib import Path

from dynorig.offline.mocks import declare

PAGE = Path(__file__).parents[2] / "docs/components.md"


def test_the_documented_program_serves_only_after_the_download_and_measures_last():
    (source,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)

    names = [each.name for each in declare(lambda: exec(source, {}), "mine", {})]

    order = ["storage-claim", "download-wait", "server-deployment", "server-wait", "benchmark-wait"]
    assert [name for name in names if name in order] == order
