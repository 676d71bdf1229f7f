"""Pods follow the manifest folder and the manager's decisions."""

import os
import shutil
import threading
import time

import pytest

from cpuwarden.runtimes.process import directory, records
from tests.support.eventually import eventually
from tests.support.static_pods import is_alive


def has_caveat(running, text):
    return any(
        text in it for it in (*running.runtime.notes, *(each.message for each in running.runtime.conditions))
    )


def test_a_manifest_added_changed_and_removed_takes_effect_before_the_next_period(pods, start):
    running = start()
    eventually(lambda: running.manager.calls)
    pods.add("web", "trap 'sleep 0.2; echo old >> order; exit' TERM; touch ready; sleep 600 & wait")
    eventually((pods.evidence / "ready").exists, timeout=5)
    pods.add("web", "echo new >> order; exec sleep 600")
    eventually(lambda: pods.read("order") == "old\nnew\n", timeout=5)
    pods.remove("web")
    eventually(lambda: not running.manager.pods, timeout=5)
    assert not is_alive(pods.pid("web"))


def test_a_broken_empty_or_half_written_manifest_leaves_its_pod_alone(pods, start):
    pods.add("web")
    whole = pods.file("web").read_text()
    running = start()
    pid = eventually(lambda: pods.pid("web"))
    for text, complaint in ((whole[:50], "ends too early"), ("", "holds no pod")):
        pods.file("web").write_text(text)
        eventually(lambda complaint=complaint: has_caveat(running, complaint))
    with pods.file("web").open("w") as file:
        file.write(whole.replace("600", "601"))
        file.flush()
        (pods.folder / "unrelated").touch()
        eventually(lambda: has_caveat(running, "still being written"))
        file.seek(0)
        file.write(whole)
    eventually(lambda: not running.runtime.conditions)
    assert len(pods.starts("web")) == 1
    assert is_alive(pid)


def test_saving_by_rename_renaming_and_backup_files_restart_nothing(pods, start):
    pods.add("web")
    running = start()
    eventually(lambda: pods.pid("web"))
    backup = pods.file("web").rename(pods.folder / "web.yaml~")
    shutil.copy(backup, pods.file("renamed"))
    shutil.copy(backup, pods.file("a-copy"))
    eventually(lambda: has_caveat(running, "has the name or UID of a pod in"))
    assert len(running.manager.called("offer_pod")) == 1
    assert not running.manager.called("remove_pod")


def has_looked(pods, running, name):
    """Waits until the runtime has read the folder as it is now."""
    pods.add(name, image="not-host")
    eventually(lambda: has_caveat(running, f"{name}.yaml"))


@pytest.mark.parametrize("back_as", ["web", "renamed"])
def test_files_that_are_away_for_a_moment_restart_no_pod_and_no_finished_job(
    pods, start, monkeypatch, back_as
):
    monkeypatch.setattr(directory, "_ABSENCE_S", 600)
    pods.add("web")
    pods.add("job", "true", spec={"restartPolicy": "Never"})
    running = start()
    eventually(lambda: pods.pid("web") and has_caveat(running, "completed"))
    web, job = (pods.file(name).rename(pods.top / name) for name in ("web", "job"))
    has_looked(pods, running, "first")
    web.rename(pods.file(back_as))
    job.rename(pods.file("job"))
    has_looked(pods, running, "second")
    assert len(running.manager.called("offer_pod")) == 2
    assert len(running.manager.called("remove_pod")) == 1
    assert is_alive(pods.pid("web"))


@pytest.mark.parametrize("step", ["require_root_only", "read_input"])
def test_a_file_that_is_removed_during_a_scan_is_no_problem_but_a_broken_link_is(pods, monkeypatch, step):
    pods.add("web")
    folder = directory.ManifestDirectory(pods.folder)
    started = folder.scan()
    real = getattr(directory, step)

    def after_its_removal(path):
        path.unlink(missing_ok=True)
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(directory, step, after_its_removal)
        assert (folder.scan(started), folder.problems) == ([], [])
    assert list(folder.awaited) == [started[0].pod.uid]

    pods.file("web").symlink_to("nowhere")
    assert folder.scan(started) == started
    assert ["No such file" in problem for problem in folder.problems] == [True]


def test_a_file_that_comes_back_empty_still_holds_its_pod(pods, start, monkeypatch):
    monkeypatch.setattr(directory, "_ABSENCE_S", 600)
    pods.add("web")
    running = start()
    eventually(lambda: pods.pid("web"))
    pods.remove("web")
    has_looked(pods, running, "first")
    pods.file("web").touch(0o644)
    eventually(lambda: has_caveat(running, "its pods are left as they are"))
    assert not running.manager.called("remove_pod")


def test_a_pod_that_is_taken_out_of_one_file_and_then_put_in_another_stays(pods, start, monkeypatch):
    monkeypatch.setattr(directory, "_ABSENCE_S", 600)
    pods.add("web")
    pods.add("db")
    web, db = (pods.file(name).read_text() for name in ("web", "db"))
    pods.remove("db")
    pods.file("web").write_text(f"{web}\n---\n{db}")
    running = start()
    eventually(lambda: pods.pid("db"))
    pods.file("web").write_text(web)
    has_looked(pods, running, "first")
    pods.add("db")
    has_looked(pods, running, "second")
    assert not running.manager.called("remove_pod")
    assert is_alive(pods.pid("db"))


def test_a_job_that_ends_while_its_resize_waits_is_not_run_again(pods, start):
    job = {"script": "until [ -e go ]; do sleep 0.02; done", "spec": {"restartPolicy": "Never"}}
    pods.add("job", cpu=1, **job)
    running = start()
    eventually(lambda: pods.pid("job"))
    running.manager.has_room = False
    pods.add("job", cpu=8, **job)
    eventually(lambda: running.manager.called("resize"))
    (pods.evidence / "go").touch()
    eventually(lambda: running.manager.called("remove_pod"))
    has_looked(pods, running, "first")
    assert len(running.manager.called("offer_pod")) == 1


def test_a_folder_that_vanishes_stops_nothing_and_its_replacement_is_followed(pods, start):
    pods.add("web")
    running = start()
    pid = eventually(lambda: pods.pid("web"))
    moved = pods.folder.rename(pods.top / "moved")
    eventually(lambda: has_caveat(running, "left as they are"), timeout=5)
    shutil.copytree(moved, pods.top / "copy")
    (pods.top / "copy").rename(pods.folder)
    pods.add("other")
    eventually(lambda: pods.pid("other"), timeout=5)
    assert is_alive(pid)


def test_a_change_of_cpu_alone_is_a_resize_and_any_other_a_restart(pods, start):
    pods.add("db", cpu=2)
    running = start()
    pid = eventually(lambda: pods.pid("db"))
    (uid,) = running.manager.pods
    pods.add("db", cpu=4)
    (resized,) = eventually(lambda: running.manager.called("resize"))
    assert (resized.pod.uid, resized.pod.requests.millicpu) == (uid, 4000)
    assert is_alive(pid)
    pods.add("db", cpu=4, memory="65Mi")
    eventually(lambda: pods.pid("db") != pid)
    assert uid not in running.manager.pods


def test_an_accepted_size_is_kept_when_a_refused_one_follows_at_once(pods, start):
    pods.add("db", cpu=4)
    running = start()
    eventually(lambda: pods.pid("db"))
    manager = running.manager
    manager.has_room = False
    pods.add("db", cpu=2)
    (smaller,) = eventually(lambda: manager.called("resize"))
    accepted = threading.Event()
    running.call(lambda: (manager.accept_resize(smaller.pod), accepted.set()))
    assert accepted.wait(15)
    pods.add("db", cpu=8)
    eventually(lambda: len(manager.called("resize")) == 2)
    assert records.Records(pods.state_dir).load_pod(smaller.pod.uid).pod == smaller.pod


def test_a_pod_waits_for_admission_and_can_be_resized_or_withdrawn_meanwhile(pods, start):
    pods.add("big", cpu=8)
    pods.add("gone")
    running = start(has_room=False)
    eventually(lambda: len(running.manager.offers) == 2)
    pods.add("big", cpu=1)
    pods.remove("gone")
    eventually(
        lambda: [each.pod.requests.millicpu for each in list(running.manager.offers.values())] == [1000]
    )
    assert not pods.starts("big")
    running.call(running.manager.admit_all)
    eventually(lambda: pods.pid("big"))
    assert not pods.starts("gone")


def test_an_evicted_pod_stops_and_is_offered_again(pods, start):
    pods.add("victim")
    running = start()
    pid = eventually(lambda: pods.pid("victim"))
    running.manager.has_room = False
    running.call(running.runtime.evict_pod, *running.manager.pods, "preempted")
    eventually(lambda: running.manager.offers)
    assert not is_alive(pid)


def test_a_pod_evicted_as_it_is_admitted_is_offered_again(pods, start):
    pods.add("victim")
    running = start(has_room=False)
    (uid,) = eventually(lambda: running.manager.offers)
    running.call(lambda: (running.manager.admit_all(), running.runtime.evict_pod(uid, "preempted")))
    eventually(lambda: len(running.manager.called("offer_pod")) == 2)
    assert not pods.supervisors()


def test_a_finished_pod_gives_its_room_back_and_is_not_run_again(pods, start):
    pods.add("job", "true", spec={"restartPolicy": "Never"})
    running = start()
    eventually(lambda: running.runtime.notes == ["completed: default/job"])
    pods.add("later")
    eventually(lambda: pods.pid("later"))
    assert [pod.name for pod in running.manager.pods.values()] == ["later"]
    assert len(pods.starts("job")) == 1


def test_exit_when_done_names_what_was_refused_or_never_fitted(pods, start):
    pods.add("huge", cpu=999)
    pods.add("nginx", image="nginx")
    running = start(exit_when_done=True, has_room=False)
    running.wait()
    refused, unplaced = running.runtime.failures
    assert "nginx.yaml: spec.containers[0].image" in refused
    assert unplaced == "pod default/huge was never admitted"


def test_only_the_latest_departed_pods_keep_their_logs(pods, start, monkeypatch):
    monkeypatch.setattr(records, "DEPARTED_LOGS_KEPT", 2)
    for age in range(1, 5):
        folder = pods.state_dir / "logs" / f"default_old-{age}"
        folder.mkdir(parents=True)
        os.utime(folder, (0, time.time() - age))
    pods.add("job", "echo hello", spec={"restartPolicy": "Never"})
    start(exit_when_done=True).wait()
    assert sorted(os.listdir(pods.state_dir / "logs")) == ["default_job", "default_old-1", "default_old-2"]
