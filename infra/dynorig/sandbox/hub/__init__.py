"""A mock of the Hugging Face Hub."""
