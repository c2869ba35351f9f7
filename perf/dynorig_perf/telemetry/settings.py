"""What a diagnosis is told about the user's settings."""

from dynorig_perf.endpoint import Role
from dynorig_perf.model import Spec


class SettingNames(Spec):
    """What to raise, as the user would write it. The defaults are for an engine that is not known."""

    batch: str = "the engine's limit on requests in a batch"
    step_tokens: str = "the engine's limit on tokens in a step"
    kv_cache: str = "the KV cache's memory"
    workers: str = "the number of workers"


class GroupSettings(Spec):
    """One worker group's. A limit is None unless the user has set it."""

    role: Role
    replicas: int
    has_one_batch: bool = True
    """False if a worker's ranks may each have their own batch and KV cache."""
    max_requests: int | None = None
    max_tokens: int | None = None
    names: SettingNames = SettingNames()


class ServerSettings(Spec):
    groups: list[GroupSettings] = []
    """Empty for a server that dynorig did not deploy."""
    flags: dict[str, SettingNames] = {}
    """For such a server, by engine. Its metrics show which one it runs."""
    router: str = "routing mode"
    load: str = "the load"
