"""The dynorig command."""

import atexit
import gc
import os

# Imports make many objects and no garbage, so collect rarely, and skip the collection at exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
# Pydantic would search every installed package for plugins.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
