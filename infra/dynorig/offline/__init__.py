"""Mocks of the AWS, Kubernetes and step providers, so that the real program runs with no cloud and no cluster."""
