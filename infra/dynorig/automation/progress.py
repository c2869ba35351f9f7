"""How library code reports what it is doing. The caller decides where that goes."""

from contextlib import AbstractContextManager
from typing import Protocol


class Progress(Protocol):
    def __call__(self, line: str, style: str = "") -> None:
        """Reports one line, from any thread. `style` is `bold`, `dim`, `yellow` for a warning, or empty."""

    def waiting_for(self, what: str) -> None:
        """Replaces the description of the work in progress."""

    def step(self, title: str) -> AbstractContextManager[None]:
        """Announces a long piece of work."""
