"""The dynorig command."""

import atexit
import gc
import os

# Skip the garbage collection at exit.
atexit.register(gc.freeze)
# Pydantic would search every installed package for plugins.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
