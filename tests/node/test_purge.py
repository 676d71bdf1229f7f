"""`release --purge`, on folders: the lab shows that a container's mount follows the rename."""

import errno
import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from cpuwarden.app.purge import purge_state, wait_for_agent_to_stop
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import WardenError
from cpuwarden.node.enforce.cpus_files import CpusFiles
from cpuwarden.node.store import lock_state_dir
from cpuwarden.runtimes.deadline import Deadline


@pytest.fixture
def host(tmp_path):
    (tmp_path / "host/var/lib/kubelet/pods/living").mkdir(parents=True)
    return tmp_path / "host"


@pytest.fixture
def state(tmp_path, host):
    """The state folder is at one path on the host and here. A link stands in for the container's mount."""
    path = tmp_path / "state"
    folder = host / path.relative_to("/")
    folder.mkdir(parents=True)
    path.symlink_to(folder)
    for name in ("state.json", "state.json.corrupt.2", ".undo.json.new", "cpuwarden.sock"):
        (folder / name).touch()
    files = CpusFiles(path)
    for uid in ("living", "gone", ".."):
        files.provide(uid, "app", CpuSet.parse("1-2"), Deadline(60))
    files.flush()
    return path


def test_the_folder_goes_and_a_living_pods_file_moves_to_its_own_folder(state, host):
    held = (state / "cpus/living/app").stat()
    assert purge_state(state, host) == [f"removed {state}"]
    assert not state.exists()
    (file,) = (path for path in host.rglob("*") if path.is_file())
    assert file.is_relative_to(host / "var/lib/kubelet/pods/living")
    assert (file.read_text(), os.path.samestat(file.parent.stat(), held)) == ("1-2\n", True)


def test_a_living_pods_file_stays_if_it_cannot_move(state, host, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another mount")

    monkeypatch.setattr(Path, "rename", refuse)
    assert purge_state(state, host) == [f"left {state}, which still holds cpus"]
    assert [path.name for path in (state / "cpus").iterdir()] == ["living"]


def test_every_pods_file_stays_if_the_kubelets_folder_is_not_found(state, host):
    (host / "var/lib/kubelet").rename(host / "elsewhere")
    purge_state(state, host)
    assert len(list(state.glob("cpus/*/app/cpus"))) == 3


@pytest.mark.parametrize(("name", "said"), [("notes", "still holds notes"), ("site.json", "cpuwarden run")])
def test_what_is_not_the_agents_stays(state, host, name, said):
    (state / name).touch()
    assert said in purge_state(state, host)[0]
    assert (state / name).exists()


def test_another_folder_at_the_hosts_path_is_not_touched(state, host):
    folder = state.resolve()
    state.unlink()
    state.mkdir()
    with pytest.raises(WardenError, match="is not the state directory"):
        purge_state(state, host)
    assert (folder / "state.json").exists()


def test_it_waits_for_an_agent_that_is_stopping_and_leaves_one_that_runs_alone(state, host, monkeypatch):
    with ExitStack() as agent:
        agent.enter_context(lock_state_dir(state))
        with pytest.raises(WardenError, match="already running"):
            purge_state(state, host)
        monkeypatch.setattr(time, "sleep", lambda _: agent.close())
        wait_for_agent_to_stop(state)
        assert purge_state(state, host) == [f"removed {state}"]
