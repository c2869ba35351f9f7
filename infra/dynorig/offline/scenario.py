"""Departures from the stand-ins' usual answers."""

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dynorig.offline import invokes
from dynorig.offline.answers import Properties

_FILE = "scenario.json"


@dataclass(frozen=True)
class Scenario:
    failures: dict[str, str] = field(default_factory=dict)
    """From a resource's name to the error with which its creation fails."""
    stuck: dict[str, str] = field(default_factory=dict)
    """The same for its deletion."""
    invokes: dict[str, Properties | str] = field(default_factory=dict)
    """From a function, such as `getServiceQuota`, to fields of its answer, or to an error."""
    drift: dict[str, Properties] = field(default_factory=dict)
    """From a resource's name to the fields that a refresh finds."""
    seconds_ago: float = 0
    """Steps take themselves to run this long ago."""

    def save(self, plugins: Path) -> None:
        """Holds for every later call to the plugins in that folder."""
        (plugins / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, plugins: Path) -> "Scenario":
        path = plugins / _FILE
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def step_time(self) -> datetime:
        return datetime.now(UTC) - timedelta(seconds=self.seconds_ago)

    def invoke(self, token: str, args: Properties, region: str | None) -> Properties:
        """Raises LookupError with the error, if the call fails."""
        given = self.invokes.get(token.rpartition(":")[2])
        if isinstance(given, str):
            raise LookupError(given)
        try:
            usual = invokes.invoke(token, args, region, datetime.now(UTC))
        except LookupError:
            if given is None:
                raise
            usual = {}
        return {**usual, **(given or {})}
