"""Talks to a live cluster: waits, diagnoses and copies files."""
