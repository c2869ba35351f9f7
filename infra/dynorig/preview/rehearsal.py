"""Runs a revision's program on the real engine, with mock providers and a state that is thrown away."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pulumi import automation

from dynorig.automation.workspace import explained, scratch_stack
from dynorig.config.invocation import INVOCATION_VARIABLE, SANDBOX_VARIABLE, ProgramInvocation
from dynorig.config.stack_file import REGION
from dynorig.offline.provider import plugins
from dynorig.preview.changes import Change, changes_of
from dynorig.preview.side import Revision, python_path
from dynorig_perf.errors import RunError
from dynorig_perf.events import Printer
from dynorig_perf.secrets import SECRET_PREFIX

_PRIVATE = ("AWS_", "HF_", "HUGGING_FACE_", "KUBE", "PULUMI_", SECRET_PREFIX, INVOCATION_VARIABLE, SANDBOX_VARIABLE)
_DUMMY_SECRET = '{"auths": {}}'


@contextmanager
def without_credentials() -> Iterator[None]:
    """Hides the user's tokens, clouds and Pulumi settings from every process started meanwhile."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_PRIVATE)}
    try:
        yield
    finally:
        os.environ.update(hidden)


@dataclass(frozen=True)
class Rehearsal:
    folder: Path
    sandbox: bool = False
    progress: Printer = lambda _: None

    def up(self, revision: Revision, sets: Sequence[str] = ()) -> list[Change]:
        """Runs an update and returns its changes. A preview would report more: it cannot know what a Job finds."""
        return changes_of(_documents(self._pulumi(revision, sets, "up", "--yes", "--skip-preview")))

    def plan(self, revision: Revision, sets: Sequence[str] = ()) -> str:
        return self._pulumi(revision, sets, "preview")

    def _pulumi(self, revision: Revision, sets: Sequence[str], *command: str) -> str:
        assert revision.file
        variables = {
            INVOCATION_VARIABLE: ProgramInvocation(
                root=revision.root, sets=list(sets), sandbox=self.sandbox, is_rehearsal=True
            ).model_dump_json(),
            SANDBOX_VARIABLE: str(self.folder / "sandbox"),
            "KUBECONFIG": str(self.folder / "no-kubeconfig"),
            "PYTHONPATH": python_path(revision.root),
            # The state is written once, not after every step.
            "PULUMI_EXPERIMENTAL": "true",
            "PULUMI_SKIP_CHECKPOINTS": "true",
            **{SECRET_PREFIX + key: _DUMMY_SECRET for key in revision.secret_keys},
        }
        path = [plugins(self.folder / "plugins")]
        try:
            stack = scratch_stack(
                self.folder, revision.file, root=revision.root, path=path, env=variables, progress=self.progress
            )
            if keys := revision.file.secret_keys:
                stack.set_all_config({key: automation.ConfigValue(_DUMMY_SECRET, secret=True) for key in keys})
            if (region := revision.settings.get("region")) and region != revision.file.config.get(REGION):
                stack.set_config(REGION, automation.ConfigValue(region))  # The provider knows nothing of `--set`.
            workspace = stack.workspace
            arguments = [*command, "--json", "--stack", stack.name]
            return workspace.pulumi_command.run(arguments, workspace.work_dir, workspace.env_vars).stdout
        except automation.CommandError as error:
            complaints = _complaints(str(error).partition("stdout:")[2])
            raise RunError("\n".join(complaints)) if complaints else explained(error) from None


def _documents(output: str) -> Iterator[dict[str, Any]]:
    """Yields the JSON documents in Pulumi's output: an update's events, or a preview's one plan."""
    decoder, position = json.JSONDecoder(), 0
    while (start := output.find("{", position)) >= 0:
        try:
            document, position = decoder.raw_decode(output, start)
        except ValueError:
            return
        yield document


def _complaints(output: str) -> list[str]:
    found = [
        diagnostic["message"].strip().removeprefix("error: ")
        for document in _documents(output)
        for diagnostic in document.get("diagnostics") or [document.get("diagnosticEvent", {})]
        if diagnostic.get("severity") == "error"
    ]
    return [text for text in dict.fromkeys(found) if text not in ("update failed", "preview failed")]
