"""A stand-in for the Dynamo operator."""
