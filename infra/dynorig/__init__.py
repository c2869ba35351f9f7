"""The dynorig program and its command line."""

import gc

# The command, the Pulumi program and the mock providers spend most of their time on imports, which make many objects
# and no garbage.
gc.set_threshold(100_000)
