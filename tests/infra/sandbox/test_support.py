"""Where the sandbox cannot run, it says why and what to do."""

import pytest

from dynorig.sandbox import support
from dynorig_perf.errors import RunError


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Of a plain user on a machine with these files."""
    monkeypatch.setattr(support.os, "geteuid", lambda: 4321)
    monkeypatch.setattr(support, "missing_packages", list)

    def refuse(files):
        for name, content in ({"etc/subuid": "4321:100000:65536", "etc/subgid": "4321:100000:65536"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        with pytest.raises(RunError) as refused:
            support.require_support(tmp_path)
        return str(refused.value)

    return refuse


@pytest.mark.parametrize(
    ("file", "content", "remedy"),
    [
        ("proc/sys/user/max_user_namespaces", "0", "sysctl -w user.max_user_namespaces=15000"),
        ("proc/sys/kernel/unprivileged_userns_clone", "0", "sysctl -w kernel.unprivileged_userns_clone=1"),
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_restrict_unprivileged_userns=0"),
        ("etc/subgid", "4321:100000:1", "usermod --add-subuids"),
    ],
)
def test_a_machine_without_user_namespaces_gets_the_command_that_allows_them(refusal, file, content, remedy):
    assert remedy in refusal({file: content})


def test_macos_is_pointed_to_a_virtual_machine_or_a_cluster(refusal, monkeypatch):
    monkeypatch.setattr(support.platform, "system", lambda: "Darwin")

    assert "which macOS lacks. Run dynorig in a Linux virtual machine" in refusal({})


def test_missing_packages_and_an_old_containerd_are_named(refusal, monkeypatch):
    monkeypatch.setattr(support, "containerd_version", lambda: (1, 4))
    assert "containerd 1.6 or later" in refusal({})

    monkeypatch.setattr(support, "missing_packages", lambda: ["nftables"])
    assert "sudo apt-get install nftables" in refusal({})
