"""`cpuwarden run` on this machine's kernel: in cgroups beneath the test's own, and by affinity."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from cpuwarden.core.errors import WardenError
from cpuwarden.core.settings import Settings
from cpuwarden.runtimes.process.cgroups import root
from tests.support.eventually import eventually
from tests.support.static_pods import StaticPods, is_alive
from tests.support.warden import NOBODY, Warden, cgroups_of_its_own

ONCE = {"restartPolicy": "Never"}
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU cannot be exclusive")


@pytest.fixture
def pods():
    # Another user cannot enter pytest's own temporary folders.
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        yield StaticPods(Path(top))


@pytest.fixture
def cgroups():
    with cgroups_of_its_own() as folders:
        yield folders


@pytest.fixture
def with_cgroups(pods, cgroups):
    warden = Warden(pods, enter=cgroups.values())
    yield warden
    warden.close()


@pytest.fixture
def by_affinity(pods):
    user = NOBODY if os.geteuid() == 0 else None
    os.chown(pods.state_dir, user or -1, -1)
    warden = Warden(pods, user=user)
    yield warden
    warden.close()


def has_noted(warden, note):
    eventually(lambda: note in (warden.status() or {}).get("notes", ()), 60)


def subgroups(cgroups):
    return [path for top in cgroups.values() for path in top.iterdir() if path.is_dir()]


@needs_two_cpus
@pytest.mark.parametrize(
    ("kind", "stop_signal"), [("with_cgroups", signal.SIGTERM), ("by_affinity", signal.SIGINT)]
)
def test_a_pinned_pod_has_its_cpu_alone_through_a_crash_and_a_signal_ends_all(
    request, pods, kind, stop_signal
):
    warden = request.getfixturevalue(kind)
    pods.add("web")
    web, _ = warden.start().started("web")
    everything = os.sched_getaffinity(web)
    pods.add("db", cpu=1)
    db, first_cpus = warden.started("db")
    assert os.sched_getaffinity(db) == {int(first_cpus)} == everything - os.sched_getaffinity(web)

    warden.kill()
    warden.start()
    row = eventually(lambda: warden.row("db"))
    assert (row["state"], row["exclusive"], row["effective"]) == ("running", True, first_cpus)
    pods.remove("db")
    eventually(lambda: os.sched_getaffinity(web) == everything)
    assert len(pods.starts("web")) == len(pods.starts("db")) == 1

    warden.process.send_signal(stop_signal)
    assert warden.wait() == 0
    assert not is_alive(web)
    assert kind == "by_affinity" or not subgroups(request.getfixturevalue("cgroups"))


def test_a_second_manager_is_refused_and_so_is_one_that_finds_anothers_pods(
    with_cgroups, cgroups, pods, tmp_path
):
    pods.add("web")
    web, _ = with_cgroups.start().started("web")
    second = Warden(StaticPods(tmp_path), enter=cgroups.values())
    assert second.start().wait() == 2
    assert "already manages the root cgroup" in second.output
    with_cgroups.kill()
    assert second.start().wait() == 2
    assert "another state directory" in second.output
    assert is_alive(web)


def test_with_every_saved_file_emptied_a_pod_is_adopted_and_a_dead_ones_cgroup_removed(
    with_cgroups, cgroups, pods
):
    pods.add("web")
    pods.add("gone", "sleep 600 & echo $! > orphan; wait")
    web, _ = with_cgroups.start().started("web")
    orphan = int(eventually(lambda: pods.read("orphan")))
    with_cgroups.kill()
    os.kill(pods.supervisors()["gone"], signal.SIGKILL)
    pods.remove("gone")
    for file in pods.state_dir.glob("**/*.json"):
        file.write_text("")

    with_cgroups.start()
    assert eventually(lambda: with_cgroups.row("web"))["state"] == "running"
    assert (is_alive(web), is_alive(orphan)) == (True, False)
    assert len(list(cgroups["cpuset"].glob("kubepods/besteffort/pod*"))) == 1
    assert with_cgroups.stop() == 0
    assert not subgroups(cgroups)


@needs_two_cpus
def test_one_shot_pods_take_turns_on_the_exclusive_cpus(with_cgroups, cgroups, pods):
    names = [f"job-{number}" for number in range(8)]
    for name in names:
        pods.add(name, "true", cpu=1, spec=ONCE)
    assert with_cgroups.start("--exit-when-done").wait() == 0
    assert all(cpus.isdigit() for name in names for _, cpus in pods.starts(name))
    assert [len(pods.starts(name)) for name in names] == [1] * 8
    assert not subgroups(cgroups)


def test_survivors_in_cgroups_are_never_left_to_affinity(with_cgroups, pods, monkeypatch):
    pods.add("web")
    web, _ = with_cgroups.start().started("web")
    with_cgroups.kill()
    monkeypatch.setattr(root, "find_cgroups", lambda: None)
    with (
        pytest.raises(WardenError, match="cannot be managed now"),
        root.claim_cgroup_root(Settings(), pods.state_dir),
    ):
        pass
    assert is_alive(web)


@pytest.mark.parametrize(
    ("script", "fields", "status", "warning"),
    [
        ("true", {}, 0, ""),
        ("exit 3", {}, 1, "pod default/job failed: container job exited with code 3"),
        ("true", {"cpu": 9999}, 1, "pod default/job was never admitted"),
        ("true", {"image": "nginx"}, 1, "job.yaml"),
    ],
)
def test_exit_when_done_succeeds_only_if_every_pod_did(with_cgroups, pods, script, fields, status, warning):
    pods.add("job", script, spec=ONCE, **fields)
    assert with_cgroups.start("--exit-when-done").wait() == status
    assert warning in with_cgroups.output.partition("\nwarning: ")[2]


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [
        ("site.json", b'{"version":1', b'{"version":2'),
        ("pods/*/pod.json", b'{"version":1', b'{"version":2'),
        ("pods/*/job.status", b"1 job", b"2 job"),
    ],
)
def test_a_record_of_a_newer_format_refuses_the_start_and_nothing_changes(
    with_cgroups, pods, pattern, old, new
):
    pods.add("job", "true", spec=ONCE)
    has_noted(with_cgroups.start(), "completed: default/job")
    with_cgroups.kill()
    (record,) = pods.state_dir.glob(pattern)
    record.write_bytes(record.read_bytes().replace(old, new))

    def files():
        return {path: path.read_bytes() for path in pods.state_dir.rglob("*") if path.is_file()}

    before = files()
    assert with_cgroups.start("--exit-when-done").wait() == 2
    assert f"{record}: a newer cpuwarden saved it in format 2" in with_cgroups.output
    assert (files(), len(pods.starts("job"))) == (before, 1)


@pytest.fixture
def on_small_disk(pods, cgroups):
    """Its state folder is a disk of 1 MiB that no other process sees."""
    script = 'mount -t tmpfs -o size=1m,mode=755 none "$0" && echo mounted && exec cat'
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", script, pods.state_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs a mount namespace")

        class Inside(Warden):
            disk = Path(f"/proc/{holder.pid}/root{pods.state_dir}")

            def _command(self, *words):
                return ["nsenter", "--mount", f"--target={holder.pid}", *super()._command(*words)]

            def fill_disk(self):
                with pytest.raises(OSError, match="No space left"):
                    (self.disk / "filler").write_bytes(bytes(2**21))

        warden = Inside(pods, enter=cgroups.values())
        yield warden
        warden.close()


def test_logs_leave_room_for_the_records_of_later_jobs(on_small_disk, pods):
    pods.add("chatty", "seq 500000", spec=ONCE)
    has_noted(on_small_disk.start(), "completed: default/chatty")
    pods.add("later", "true", spec=ONCE)
    has_noted(on_small_disk, "completed: default/chatty, default/later")
    assert (on_small_disk.disk / "logs/default_chatty/chatty.log").stat().st_size > 2**19
    on_small_disk.kill()
    assert on_small_disk.start("--exit-when-done").wait() == 0
    assert len(pods.starts("chatty")) == len(pods.starts("later")) == 1


def test_a_job_that_ends_on_a_full_disk_during_an_outage_keeps_its_exit_code(on_small_disk, pods):
    pods.add("job", "until [ -e go ]; do sleep 0.02; done", spec=ONCE)
    on_small_disk.start().started("job")
    on_small_disk.kill()
    on_small_disk.fill_disk()
    (pods.evidence / "go").touch()
    eventually(lambda: not pods.supervisors())
    assert on_small_disk.start("--exit-when-done").wait() == 0
    assert len(pods.starts("job")) == 1


def test_on_a_full_disk_a_service_starts_and_a_job_waits_until_it_can_be_recorded(on_small_disk, pods):
    on_small_disk.fill_disk()
    pods.add("job", "true", spec=ONCE)
    pods.add("web")
    on_small_disk.start().started("web")
    eventually(lambda: "disk is full" in on_small_disk.output)
    assert not pods.starts("job")
    (on_small_disk.disk / "filler").unlink()
    has_noted(on_small_disk, "completed: default/job")
    on_small_disk.kill()
    has_noted(on_small_disk.start(), "completed: default/job")
    assert len(pods.starts("job")) == len(pods.starts("web")) == 1
