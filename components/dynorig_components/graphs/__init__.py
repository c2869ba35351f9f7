"""Reads a DynamoGraphDeployment that a user wrote, and ties it to a stack."""
