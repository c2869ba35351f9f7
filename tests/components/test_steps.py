import ast
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

from dynorig_components import steps
from dynorig_components.kube.interrupt import INTERRUPTED


def test_the_installed_pulumi_passes_ctrl_c_on_to_a_wait():
    module = ast.parse(Path(find_spec("pulumi.dynamic.__main__").origin).read_text())
    assert ast.unparse(module.body.pop()) == "main()"  # It would serve for good.
    host = ModuleType("host")
    exec(compile(module, "host", "exec"), host.__dict__)
    cancel = host.DynamicResourceProviderServicer().Cancel
    try:
        assert steps._forward_cancel(host)
        cancel(None, None)
        assert INTERRUPTED.is_set()
    finally:
        INTERRUPTED.clear()


def test_a_pulumi_whose_internals_changed_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace())
    monkeypatch.setattr(steps, "_exit_with_engine", lambda: None)

    steps._StepProvider().configure(None)

    assert "Ctrl-C cannot end" in capsys.readouterr().err
