"""`release --purge`: remove the agent's state directory, without taking a file from a running container."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from cpuwarden.config.load import DEFAULT_ROOT_DIR
from cpuwarden.core.errors import WardenError
from cpuwarden.formats.state import SETTINGS_FILE, STATE_FILE
from cpuwarden.formats.status import SOCKET_FILE
from cpuwarden.kubelet.discovery import find_kubelet
from cpuwarden.linux.files import remove_saved
from cpuwarden.linux.filetree import under_root
from cpuwarden.node.enforce.journal import JOURNAL_FILE
from cpuwarden.node.store import lock_state_dir

# Only these go, with their drafts and corrupt copies: --state-dir may name a directory that holds more.
_OURS = (STATE_FILE, SETTINGS_FILE, JOURNAL_FILE, SOCKET_FILE, "lock")
_STOPPING_S = 60


def wait_for_agent_to_stop(state_dir: Path) -> None:
    """A node that was out of touch learns of the agent's deletion and of its release at the same moment."""
    for _ in range(_STOPPING_S if state_dir.is_dir() else 0):
        with suppress(WardenError), lock_state_dir(state_dir):
            return
        time.sleep(1)


def purge_state(state_dir: Path, host_root: Path) -> list[str]:
    """For a node that has been released. Returns the lines of a report."""
    if not state_dir.is_dir():
        return []
    # In a container the state directory is a mount point, which can be removed only from the host's side.
    directory = under_root(host_root, str(state_dir))
    if not (directory.is_dir() and directory.samefile(state_dir)):
        raise WardenError(
            f"{directory} is not the state directory", remedy="mount that at the host's own path"
        )
    try:
        with lock_state_dir(state_dir):
            if (directory / "site.json").exists():
                return [f"left {state_dir}, which holds the pods and logs of `cpuwarden run`"]
            _hand_over_cpus_files(directory / "cpus", host_root)
            for name in _OURS:
                remove_saved(directory / name)
            if left := sorted(os.listdir(directory)):
                return [f"left {state_dir}, which still holds {', '.join(left[:5])}"]
            directory.rmdir()
    except OSError as error:
        problem = f"cannot remove {error.filename}: {error.strerror}"
        raise WardenError(problem, remedy="the node is released; remove the directory by hand") from error
    return [f"removed {state_dir}"]


def _hand_over_cpus_files(directory: Path, host_root: Path) -> None:
    """A container's mount follows a rename, and the kubelet removes a pod's directory along with the pod."""
    if not directory.is_dir():
        return
    kubelet = None
    with suppress(WardenError):
        kubelet = find_kubelet(None, host_root)
    pods = under_root(host_root, kubelet.root_dir if kubelet else DEFAULT_ROOT_DIR) / "pods"
    # The files stay if it is not known which pods live, or if the kubelet's directory is on another mount.
    with suppress(OSError):
        living = set(os.listdir(pods))
        for files in directory.iterdir():
            if (uid := unquote(files.name)) in living:
                with suppress(OSError):
                    files.rename(tempfile.mkdtemp(prefix="cpuwarden-", dir=pods / uid))
            else:
                shutil.rmtree(files)
    with suppress(OSError):
        directory.rmdir()
