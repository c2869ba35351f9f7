"""Drives the Pulumi CLI and reads its state."""
