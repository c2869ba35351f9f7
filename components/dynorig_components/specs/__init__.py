"""Plain, frozen settings for the components."""
