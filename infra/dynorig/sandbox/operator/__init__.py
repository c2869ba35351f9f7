"""A mock of the Dynamo operator."""
