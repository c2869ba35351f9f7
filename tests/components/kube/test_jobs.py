import pytest

from dynorig_components.kube import jobs

UNBOUND = {"conditions": [{"reason": "Unschedulable", "message": "pod has unbound immediate PersistentVolumeClaims."}]}
PULLING = {"containerStatuses": [{"state": {"waiting": {"reason": "ContainerCreating"}}}]}
DONE = {"containerStatuses": [{"state": {"terminated": {"exitCode": 0, "finishedAt": "later"}}}]}


class Api:
    """Shows a Job's pod in each of its states once."""

    def __init__(self, *states):
        self.states = iter(states)

    def list(self, plural, **_):
        metadata = {"name": "download-x", "uid": "pod", "creationTimestamp": "now"}
        return [{"metadata": metadata, "status": next(self.states)}] if plural == "pods" else []

    def get(self, plural, name):
        return {"metadata": {"uid": "job"}}

    def log(self, pod):
        return ""


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (UNBOUND, "cannot be scheduled: pod has unbound immediate PersistentVolumeClaims"),
        (PULLING, "is ContainerCreating"),
    ],
)
def test_a_job_that_is_slow_to_start_says_what_it_waits_for(state, words, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "_REMINDER_SECONDS", 0)

    assert jobs.follow_job(Api(state, DONE), "download", "job") == {"startedAt": "now", "finishedAt": "later"}
    assert capsys.readouterr().out == f"The Job download has not started. Its pod {words}.\n"
