"""Workloads, the code that runs in Jobs, verdicts, results and reports."""
