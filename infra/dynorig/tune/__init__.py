"""Finds the best variant of a recipe: the space of variants, their prediction, and the search."""
