"""The old home of `Context`."""

from dynorig_perf.job.inputs import Context

__all__ = ["Context"]
