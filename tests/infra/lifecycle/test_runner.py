"""The order of a run's steps, whatever goes wrong."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from dynorig.automation.state import Deployed
from dynorig.automation.updates import LockedError
from dynorig.clusters import NotOwnerError
from dynorig.lifecycle.down import down
from dynorig.lifecycle.interrupts import Interrupts
from dynorig.lifecycle.runner import running
from dynorig.lifecycle.teardown import INTERRUPTED
from dynorig_components.kube.volume import CopyError
from dynorig_perf.errors import RunError
from dynorig_perf.events import Event, EventKind
from dynorig_perf.job.guard import HELD_SINCE

IDLE = Event(EventKind.GPUS_IDLE, "Any words at all.")
UNFINISHED = {"valid": False, "problems": ["The run has not finished."]}
COUNTS = {"planned": 4, "complete": 1, "tooLong": 0, "failed": 3, "cutShort": 0}
BLAMES_A_WORKER = {
    "valid": False,
    "problems": ["The worker w-0 was removed."],
    "points": [{"concurrency": 4, "valid": False, "problems": ["The worker w-0 was removed."], "requests": COUNTS}],
}


def measure(world, times=1, *, keep=False, interrupts=None):
    with running(world.stack, interrupts or Interrupts(), keep=keep) as runner:
        for turn in range(1, times + 1):
            runner.measure([world.request], last=turn == times)
    return runner.summary


def raising(error):
    def step(*_, **__):
        raise error

    return step


def test_idle_workers_end_during_the_update_and_the_pool_is_released_only_after_the_last(world):
    def export_until_the_workers_end(emit):
        emit(IDLE)
        world.stopped.wait(10)

    world.on_up = export_until_the_workers_end

    summary = measure(world, 2)

    assert world.calls == ["up", "end workers", "up ended", "up", "release", "up ended", "destroy"]
    assert [world.saved(folder)["timeline"]["gpusReleased"] for folder in summary.folders] == [True, True]
    summary.raise_failures()


def test_a_missing_idle_event_is_reported_and_the_gpus_still_go_off(world):
    measure(world)

    assert world.calls == ["up", "up ended", "release", "destroy"]
    assert any("never reported the GPUs idle" in line for line in world.progress)


def test_keep_ends_nothing(world):
    world.on_up = lambda emit: emit(IDLE)

    summary = measure(world, keep=True)

    assert world.calls == ["up", "up ended"]
    assert "dynorig down b200" in summary.remains


def test_each_deployment_on_a_pool_is_charged_only_its_own_time(world):
    world.gpus_since = datetime.now(UTC) - timedelta(hours=1)

    first, second = (world.saved(folder)["timeline"]["gpuHeldSeconds"] for folder in measure(world, 2).folders)

    assert second < 600 < 3600 <= first


def test_a_crash_is_recorded_with_its_cause_and_its_time_and_is_never_called_real(world):
    state = Event(EventKind.GPU_STATE, "GPU state: still on.")
    world.on_up, world.job_result = raising(RunError(f"The worker crashed.\n{state}")), UNFINISHED

    summary = measure(world, 2)

    result = world.saved(summary.folders[0])
    assert (result["problems"], result["simulated"]) == (["The worker crashed."], True)
    assert result["timeline"]["gpuHeldSeconds"] >= 300
    assert world.calls == ["up", "end workers", "up", "release", "destroy"]
    with pytest.raises(RunError, match=r"^(The worker crashed.\n){2}Nothing is left"):
        summary.raise_failures()


def test_an_interruption_releases_at_once_skips_the_rest_and_blames_no_worker(world, monkeypatch):
    interrupts = Interrupts()
    monkeypatch.setattr("dynorig.lifecycle.interrupts.interrupt_updates", lambda: True)

    def slow_to_cancel(emit):
        interrupts.request()
        world.stopped.wait(10)

    world.on_up, world.job_result = slow_to_cancel, BLAMES_A_WORKER

    summary = measure(world, 3, interrupts=interrupts)

    assert world.calls == ["up", "release", "up ended", "release", "destroy"]
    result = world.saved(summary.folders[0])
    assert result["problems"] == result["points"][0]["problems"] == [INTERRUPTED]
    with pytest.raises(KeyboardInterrupt, match="no GPU is on"):
        summary.raise_failures()


@pytest.mark.parametrize("bug", [ValueError, SystemExit])
def test_any_exception_still_tears_down(world, bug):
    world.on_up = raising(bug())

    with pytest.raises(bug):
        measure(world)

    assert world.calls == ["up", "release", "destroy"]


def test_a_stack_that_is_locked_or_someone_elses_is_left_alone(world):
    world.on_up = raising(LockedError("locked"))
    with pytest.raises(LockedError):
        measure(world)

    world.check_owner = raising(NotOwnerError("not yours"))
    with pytest.raises(NotOwnerError):
        measure(world)
    with pytest.raises(NotOwnerError):
        down("b200", world.progress, Interrupts())

    assert world.calls == ["up"]


def test_a_result_that_cannot_be_copied_releases_the_gpus_keeps_the_volume_and_says_how_to_fetch_it(world, tmp_path):
    world.fetch_error = CopyError("The disk is full.")
    advice = r"disk is full.\nThe GPUs are released. The volume.* is kept. `dynorig down b200 --out DIR`"

    with pytest.raises(RunError, match=advice):
        measure(world, 2).raise_failures()
    with pytest.raises(RunError, match=advice):
        down("b200", world.progress, Interrupts())
    assert world.calls == ["up", "up ended", "end workers", "release", "release"]

    down("b200", world.progress, Interrupts(), out=tmp_path / "elsewhere")

    assert world.saved(tmp_path / "elsewhere")["valid"]
    assert world.calls[-1] == "destroy"


def test_down_goes_on_when_it_is_interrupted_while_it_recovers_a_stale_lock(world):
    measure(world, keep=True)
    interrupts = Interrupts()
    world.recover = interrupts.request

    down("b200", world.progress, interrupts)

    assert (interrupts.requested, world.calls[-2:]) == (True, ["release", "destroy"])


def test_down_goes_on_when_the_cluster_cannot_release_or_give_the_result(world):
    measure(world, keep=True)
    world.release, world.fetch_error = raising(RunError("No answer.")), RunError("No answer.")

    down("b200", world.progress, Interrupts())

    assert world.calls[-1] == "destroy"


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ({"running": {}}, INTERRUPTED),
        ({"terminated": {"finishedAt": "2020-01-01T00:00:00Z"}}, "The worker w-0 was removed."),
    ],
)
def test_down_calls_a_run_interrupted_only_if_it_was_still_measuring(world, state, problem):
    world.job_result = BLAMES_A_WORKER
    (folder,) = measure(world, keep=True).folders
    world.benchmark_pods = [{"status": {"containerStatuses": [{"state": state}]}}]

    down("b200", world.progress, Interrupts())

    assert world.saved(folder)["problems"] == [problem]


def test_a_wait_for_capacity_does_not_use_up_the_time_limit(world):
    def queue(emit):
        emit(Event(EventKind.WAITING, "The workers are starting."))
        emit(Event(EventKind.QUEUED, "Any words at all."))
        assert not world.stopped.wait(0.6)
        emit(Event(EventKind.WAITING, "There is capacity."))
        world.stopped.wait(10)
        raise RunError("Interrupted.")

    world.on_up, world.request = queue, replace(world.request, limit_seconds=0.3)

    assert measure(world).outcomes[0].ran_out_of_time


@pytest.mark.parametrize(("minutes_ago", "seconds"), [(None, 0), (60, 0), (2, 120)])
def test_a_failed_start_counts_gpu_time_only_since_this_servers_workers_had_nodes(
    world, monkeypatch, minutes_ago, seconds
):
    notes = {HELD_SINCE: (datetime.now(UTC) - timedelta(minutes=minutes_ago)).isoformat()} if minutes_ago else {}
    monkeypatch.setattr(Deployed, "lease", "guard")
    monkeypatch.setattr("dynorig.lifecycle.teardown.read_lease", lambda *_: {"metadata": {"annotations": notes}})
    world.on_up, world.job_result = raising(RunError("It did not start.")), UNFINISHED

    (folder,) = measure(world).folders

    assert world.saved(folder)["timeline"]["gpuHeldSeconds"] == pytest.approx(seconds, abs=30)


@pytest.mark.parametrize("keep", [False, True])
def test_the_program_learns_whether_the_command_releases_the_gpus(world, keep):
    measure(world, keep=keep)

    assert world.invocation.releases_gpus is not keep


def test_a_deployment_that_hangs_is_stopped_at_its_time_limit(world):
    def hang(emit):
        emit(Event(EventKind.WAITING, "The workers are starting."))
        world.stopped.wait(10)
        raise RunError("Interrupted.")

    world.on_up, world.request = hang, replace(world.request, limit_seconds=0.01)

    (outcome,) = measure(world).outcomes

    assert outcome.ran_out_of_time
    assert "time limit" in str(outcome.failure)


def test_after_a_shortage_no_other_deployment_is_tried_and_the_cluster_is_kept(world):
    world.on_up = raising(RunError(str(Event(EventKind.NO_CAPACITY, "Any words at all."))))

    summary = measure(world, 3)

    assert (world.calls.count("up"), world.calls[-1]) == (1, "release")
    with pytest.raises(RunError, match=r"^Any words at all\.$"):
        summary.raise_failures()


def test_gpu_time_ends_when_the_cloud_says_that_billing_stopped(world):
    world.gpus_since = datetime(2026, 12, 1, 12, tzinfo=UTC)
    world.release = lambda progress: world.gpus_since + timedelta(minutes=44)

    [folder] = measure(world).folders

    assert world.saved(folder)["timeline"]["gpuHeldSeconds"] == 44 * 60


def test_a_destroy_that_an_orphan_blocks_is_tried_again_once_it_is_removed(world):
    def remove_orphans(progress):
        was_blocked = "blocked" in world.calls
        world.on_destroy = (lambda: None) if was_blocked else blocked
        return was_blocked

    def blocked():
        world.calls.append("blocked")
        raise RunError("DependencyViolation")

    world.remove_orphans = remove_orphans

    assert measure(world).teardown_failure is None
    assert world.calls[-2:] == ["blocked", "destroy"]
