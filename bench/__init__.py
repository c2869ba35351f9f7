"""`make bench`: dynorig beside its baselines, on this machine, in one run."""
