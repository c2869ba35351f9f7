"""Results as people read them. Every format is drawn from the same tables and notes."""
