"""The dynorig program and its command line."""
