"""What Pulumi runs."""

from dynorig.program.entry import main
from dynorig.program.stack import deploy

__all__ = ["deploy", "main"]
