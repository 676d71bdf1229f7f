"""The lab's own bookkeeping. A shell script stands in for QEMU."""

import json
import os
import subprocess
import sys

import pytest

from lab import cache, qemu, session
from lab.guests import NAMED, Guest
from lab.host import CHECKOUT, LabError
from lab.kernels import Kernel
from lab.results import ResultReader
from lab.schedule import Boot, Case, group, select

V1, V2 = NAMED["v1-shell"], NAMED["v2-shell"]


def reports(test, setup="passed", call="passed", teardown="passed"):
    phases = {"setup": setup, "call": call, "teardown": teardown}
    rows = [
        {"test": test, "phase": phase, "outcome": outcome, "seconds": 1, "detail": ""}
        for phase, outcome in phases.items()
    ]
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def outcomes_of(tmp_path, monkeypatch):
    monkeypatch.setattr(session.cores, "confined_to", lambda core: [])
    monkeypatch.setattr(session.cores, "favour_session", lambda leader: None)

    def boot(tests, written, before=""):
        out = tmp_path / "out"
        script = f'cd "$1"; {before}\ntouch pytest.log; printf %s "$2" >results.jsonl'
        command = ["sh", "-c", script, "sh", str(out), written]
        results = session.Session(Boot("boot", V2, False, tests), command, out, stop_early=False).run(0)
        return [result.outcome for result in results]

    return boot


def test_modules_share_a_boot_unless_they_ask_to_be_alone():
    cases = [
        Case("test_a.py::one", V2),
        Case("test_a.py::one", V1),
        Case("test_b.py::two", Guest()),
        Case("test_c.py::three", V2, alone=True),
    ]
    assert [(boot.name, boot.tests) for boot in group(cases)] == [
        ("v2-shell.c", ["test_c.py::three"]),
        ("v2-shell", ["test_a.py::one", "test_b.py::two"]),
        ("v1-shell", ["test_a.py::one"]),
    ]


def test_a_reboot_divides_the_tests_of_a_boot(tmp_path, monkeypatch):
    monkeypatch.setattr(session.Session, "_power_on", lambda self, core: None)
    names = [f"test_a.py::{name}" for name in ("one", "two", "three")]
    (boot,) = group(Case(name, V2, alone=True, after_reboot=name == names[1]) for name in names)
    session.Session(boot, [], tmp_path / "out", stop_early=False).run(0)

    def tests_in(file):
        return [word for word in (tmp_path / "out" / file).read_text().split("\0") if "::" in word]

    assert (tests_in("arguments"), tests_in("arguments-after-reboot")) == (names[:1], names[1:])


@pytest.mark.parametrize("asks", [[True], [False, True, True]], ids=["first", "twice"])
def test_a_reboot_comes_once_and_after_an_earlier_test(asks):
    with pytest.raises(LabError, match="asks for a reboot"):
        group(Case("test_a.py::test", V2, alone=True, after_reboot=each) for each in asks)


@pytest.mark.parametrize("reboots", [False, True])
def test_a_reset_ends_every_guest_that_is_not_to_reboot(tmp_path, reboots):
    command = qemu.command(V2, Kernel(tmp_path, tmp_path), [], tmp_path, reboots=reboots)
    assert ("-no-reboot" in command) != reboots


def test_slow_tests_run_only_when_asked_for():
    quick, slow = Case("test", V2), Case("test", V1, full=True)
    assert select([quick, slow], [], full=False) == [quick]
    assert select([quick, slow], ["v1-shell"], full=True) == [slow]
    with pytest.raises(LabError, match="--full may add more"):
        select([quick, slow], ["v1-shell"], full=False)


def test_a_guest_reaches_the_other_side_unchanged():
    guest = Guest("v1", "systemd", sockets=2, cores=10, threads=2, kernel_args=("isolcpus=2,3",))
    assert Guest.from_json(guest.to_json()) == guest


def test_a_result_is_read_once_and_only_when_its_last_line_is_whole(tmp_path):
    path, text = tmp_path / "results", reports("one", teardown="failed")
    reader = ResultReader(path)
    path.write_text(text[:-5])
    assert list(reader.newly_finished()) == []
    path.write_text(text)
    assert [(result.outcome, result.seconds) for result in reader.newly_finished()] == [("failed", 3)]
    assert list(reader.newly_finished()) == []


def test_tests_that_a_dying_guest_left_out_fail(outcomes_of):
    assert outcomes_of(["one", "two"], reports("one")) == ["passed", "failed"]


def test_a_guest_that_skipped_everything_fails(outcomes_of):
    assert outcomes_of(["one"], reports("one", call="skipped")) == ["skipped", "failed"]


def test_a_hung_boot_is_tried_again(outcomes_of, monkeypatch):
    monkeypatch.setattr(session, "BOOT_LIMIT_S", 0.5)
    hang_once = "[ -e hung ] || { touch hung; exec sleep 60; }"
    assert outcomes_of(["one"], reports("one"), before=hang_once) == ["passed"]


def test_a_build_is_repeated_only_for_a_new_recipe_or_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path)

    def fail(folder):
        (folder / "half").touch()
        raise LabError("interrupted")

    with pytest.raises(LabError):
        cache.cached("thing", "old", fail)
    built = []
    folders = [cache.cached("thing", recipe, built.append) for recipe in ("old", "old", "new")]
    assert built == [folders[0], folders[2]]
    assert not (folders[0] / "half").exists()


def test_an_interrupted_build_is_not_removed_while_something_is_mounted_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE", tmp_path)
    monkeypatch.setattr(cache, "MOUNTS", tmp_path / "mounts")
    folder = cache.cached("thing", "recipe", lambda folder: (folder / "shm").mkdir())
    (folder / ".complete").unlink()
    cache.MOUNTS.write_text(f"tmpfs {folder}/shm tmpfs rw 0 0\n")
    with pytest.raises(LabError, match="umount"):
        cache.cached("thing", "recipe", lambda folder: None)
    assert (folder / "shm").exists()


def test_lab_tests_refuse_to_run_on_this_machine():
    # This module only reads, so nothing is harmed if the refusal is broken.
    arguments = ["-m", "lab", "--confcutdir=tests/lab", "-p", "no:cacheprovider", "tests/lab/test_guest.py"]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *arguments]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "run only in a guest" in done.stdout
    assert " passed" not in done.stdout
