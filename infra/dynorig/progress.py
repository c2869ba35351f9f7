"""Progress on standard error: a live line on a terminal, plain lines elsewhere."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.status import Status
from rich.text import Text

from dynorig_perf.secrets import redact
from dynorig_perf.text import printable


class Progress:
    """Shows a command's progress. Code that only prints lines takes a `Printer`, which this also is."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._started = time.monotonic()
        self._status: Status | None = None

    def __call__(self, line: str, style: str = "") -> None:
        """Prints one line, from any thread. `style` is `bold`, `dim`, `yellow` for a warning, or empty."""
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        self._console.print(
            Text.assemble((f"{minutes:2}:{seconds:02} ", "dim"), (printable(redact(line), lines=True), style))
        )

    def waiting_for(self, what: str) -> None:
        """Replaces the description of the work in progress."""
        if self._status:
            self._status.update(Text(printable(redact(what))))

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        """Announces a long piece of work."""
        self(title, "bold")
        if self._status or not self._console.is_terminal:
            yield
            return
        self._status = self._console.status(Text(printable(title)))
        self._status.start()
        try:
            yield
        finally:
            self._status.stop()
            self._status = None
