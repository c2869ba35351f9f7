"""OpenTofu and the Terraform AWS provider, which Pulumi's AWS provider wraps. Only the tests install them."""

from pathlib import Path

from dynorig.tools.cache import Progress
from dynorig.tools.installers import conda_tool


def opentofu_environment(progress: Progress) -> Path:
    """A folder that holds `bin/tofu`, and the AWS provider under `plugins`. It takes 1.4 GB."""
    specs = ["opentofu ==1.11.5", "terraform-provider-aws ==6.46.0"]
    return conda_tool("opentofu", specs, progress, what="OpenTofu and the Terraform AWS provider")
