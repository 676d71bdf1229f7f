"""Which state folder `doctor` reads."""

import pytest

from cpuwarden.cli import doctor as command
from cpuwarden.doctor.gather import gather
from cpuwarden.doctor.warden import StateDirs
from cpuwarden.machine.archive import MemoryTree
from cpuwarden.machine.load import machine_in
from tests.support.nodes import managed_node

ROOTS, OWN = "/var/lib/cpuwarden", "/home/me/.local/state/cpuwarden"
USER = 1000


def found(saved_in, *, running_as=None, given=None):
    node = managed_node(running=False)
    node.files[f"{saved_in}/state.json"] = node.files.pop(f"{ROOTS}/state.json")
    node.files["/proc/self/status"] = f"Uid:\t{USER}\t{USER}"
    if running_as is not None:
        node.process("cpuwarden", argv=["cpuwarden", "run", "pods"], user=running_as)
    return gather(machine_in(MemoryTree(node.files)), state_dirs=StateDirs(given, OWN)).warden


@pytest.mark.parametrize(("folder", "user"), [(OWN, USER), (OWN, None), (ROOTS, 0), (ROOTS, None)])
def test_the_default_folder_of_this_user_or_of_root_is_found(folder, user):
    warden = found(folder, running_as=user)
    assert (list(warden.state.pods), warden.running) == (["db"], user is not None)


@pytest.mark.parametrize(("text", "said"), [('{"version": 2}', "has format 2"), ('{"vers', "is damaged")])
def test_a_newer_releases_state_is_not_called_damaged(text, said):
    node = managed_node(running=False)
    node.files[f"{ROOTS}/state.json"] = text
    (cause,) = gather(machine_in(MemoryTree(node.files))).gaps.values()
    assert cause.startswith(f"{ROOTS}/state.json: the state {said}")


def test_a_given_folder_is_the_only_one():
    assert found(OWN, given="/elsewhere") is None


def test_this_users_folder_is_the_one_that_run_takes_and_only_on_this_machine(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: USER)
    monkeypatch.setenv("XDG_STATE_HOME", "/home/me/.local/state")
    assert command.state_dirs(None, None).own == OWN
    assert command.state_dirs(None, "node.tar.gz").own == ROOTS
