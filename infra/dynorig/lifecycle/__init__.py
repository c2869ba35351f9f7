"""Run, park, down and status, as a library with no signal handlers."""
