"""Pinned programs, installed once into dynorig's cache folder."""

from dynorig.tools.cache import Progress
from dynorig.tools.installers import actionlint_bin, pulumi_bin
from dynorig.tools.pulumi_plugin import kubernetes_plugin_bin

__all__ = ["Progress", "actionlint_bin", "kubernetes_plugin_bin", "pulumi_bin"]
