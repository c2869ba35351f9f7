"""Pulumi component resources for serving and measuring an LLM. Import each from its own module."""
