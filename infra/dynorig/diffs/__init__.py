"""Compares two trees of JSON values."""
