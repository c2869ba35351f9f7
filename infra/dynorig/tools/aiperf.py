"""AIPerf for use outside the sandbox, and a tokenizer made from its own text."""

import sys
from pathlib import Path

from dynorig.tools.cache import cache_folder, installed, run
from dynorig.tools.installers import venv_tool
from dynorig_perf.events import Printer

VERSION = "0.11.0"
_TRAINER = Path(__file__).with_name("train_tokenizer.py")


def aiperf_environment(progress: Printer) -> Path:
    """A virtual environment. One that the sandbox or another Python installed is reused, as it takes 0.8 GB."""
    for found in sorted(cache_folder().glob(f"aiperf-*/lib/*/site-packages/aiperf-{VERSION}.dist-info")):
        folder = found.parents[3]
        if (folder / ".complete").exists() and (folder / "bin/python").exists():
            return folder
    # AIPerf does not run on Python 3.14. Given a version, uv finds or fetches that Python.
    python = Path(sys.executable).resolve() if sys.version_info < (3, 14) else Path("3.13")
    return venv_tool("aiperf", python, progress, what=f"AIPerf {VERSION}")


def generated_tokenizer(aiperf: Path, progress: Printer, vocabulary: int) -> Path:
    """A folder that holds `tokenizer.json`."""

    def build(folder: Path) -> None:
        run([aiperf / "bin/python", "-I", _TRAINER, folder / "tokenizer.json", str(vocabulary)])

    pins = [aiperf.name, _TRAINER.read_text(), str(vocabulary)]
    return installed("tokenizer", pins, build, progress, what="a generated tokenizer")
