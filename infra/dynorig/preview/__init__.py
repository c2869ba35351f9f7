"""What a change would do, found by running the real program against the mock providers."""
