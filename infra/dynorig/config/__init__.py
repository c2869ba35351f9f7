"""From a recipe and a stack to one frozen, checked plan."""
