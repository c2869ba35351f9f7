"""Pinned programs, installed once into dynorig's cache folder."""
