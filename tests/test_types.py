import re
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("sdk", "alias"), [("pulumi_aws", "aws"), ("pulumi_kubernetes", "k8s")])
def test_mypy_reads_every_service_that_the_source_uses(sdk, alias):
    """mypy would accept any use of a service that pyproject.toml does not list."""
    overrides = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["mypy"]["overrides"]
    (read,) = [each["module"] for each in overrides if each.get("follow_imports") == "normal"]
    sources = [file.read_text() for top in ("infra/dynorig", "components") for file in (ROOT / top).rglob("*.py")]
    named = {
        name for text in sources if sdk in text for name in re.findall(rf"(?<![\w.])(?:{alias}|{sdk})\.(\w+)", text)
    }
    used = {f"{sdk}.{name}.*" for name in named if Path(find_spec(sdk).origin).with_name(name).is_dir()}

    assert used == {module for module in read if module.startswith(sdk) and module.endswith(".*")}
