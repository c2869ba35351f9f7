"""The dynorig command."""

import gc
import os

# Both shorten the start: imports make many objects and no garbage, and pydantic would search every package for plugins.
gc.set_threshold(100_000)
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
