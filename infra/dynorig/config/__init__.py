"""Reads a recipe, a stack file and `--set`, and merges them into one validated plan."""
