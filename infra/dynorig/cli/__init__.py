"""The dynorig command."""
