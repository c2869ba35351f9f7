"""What Dynamo's replay needs for a prediction: a trace, a timing table, and a description of the workers."""


class UnpredictableError(Exception):
    """The message says why a plan has no prediction, as the end of a sentence."""
