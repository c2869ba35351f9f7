"""Turns a log of real traffic into a trace that holds no text."""
