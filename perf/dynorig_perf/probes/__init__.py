"""Probes: a few short requests that show whether a server implements a feature of the OpenAI API."""
