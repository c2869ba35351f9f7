"""Run, park, down and status, as a library with no terminal and no signal handlers."""
