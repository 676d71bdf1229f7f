"""`release`: undo all that cpuwarden set on the node."""

from contextlib import ExitStack, suppress
from pathlib import Path

from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.errors import WardenError
from cpuwarden.core.settings import CpuPolicy
from cpuwarden.formats.state import SETTINGS_FILE, SavedState, SavedTree
from cpuwarden.kubelet.discovery import find_kubelet, kubelet_names
from cpuwarden.linux.cgroups.fs import lock_existing_root
from cpuwarden.linux.cgroups.mounts import find_cgroups
from cpuwarden.linux.systemd import Systemd, booted_with_systemd
from cpuwarden.node.enforce.controller import Release
from cpuwarden.node.enforce.enforcer import CgroupEnforcer, host_controllers
from cpuwarden.node.store import StateStore, lock_state_dir

_SYSTEMD_TIMEOUT_S = 20.0


def release_node(state_dir: Path, host_root: Path) -> list[str]:
    """Returns the lines of a report, or raises `WardenError` if something is left to undo."""
    if not state_dir.is_dir():
        return [f"nothing to release: cpuwarden has never run with the state directory {state_dir}"]
    with lock_state_dir(state_dir), ExitStack() as stack:
        store, run = StateStore(state_dir), Release()
        saved, cgroups = store.load(), find_cgroups()
        if store.newer:
            raise store.newer
        tree = saved.tree
        if store.lost:
            tree = _kubelets_tree(state_dir, host_root)
            run.lines.append(
                "the saved state is unreadable, so lifted quotas stay lifted until their pods restart"
            )
        names = CgroupNames(tree.driver, tree.root) if tree else None
        systemd = None
        if cgroups and booted_with_systemd():
            systemd = Systemd(timeout_s=_SYSTEMD_TIMEOUT_S, version=cgroups.version)
        host = host_controllers(state_dir, cgroups, names, systemd, host_root)
        if cgroups and names and tree:
            stack.enter_context(lock_existing_root(cgroups, names.root))
            # A node that was only guarded has the kubelet's grants, even if no kubelet can be seen from here.
            run.kubelet_pins = not tree.fenced or _is_static(host_root, names)
            CgroupEnforcer(state_dir, cgroups, names, systemd, tree, host, owner=False).release(run)
        else:
            run.lines.append(f"no cgroups to release: the state in {state_dir} names none")
            for controller in host:
                controller.release(run)
        if run.failures:
            problem = f"not everything was released: {'; '.join(run.failures[:3])}"
            raise WardenError(problem, remedy="put that right and try again")
        with suppress(OSError):
            (state_dir / SETTINGS_FILE).unlink()
        if tree:
            store.save(SavedState(kubelet_options=saved.kubelet_options))
            store.flush()
        return run.lines


def _kubelets_tree(state_dir: Path, host_root: Path) -> SavedTree:
    kubelet = find_kubelet(None, host_root)
    if kubelet is None:
        raise WardenError(
            f"the state in {state_dir} is unreadable, and no kubelet tells which cgroups were narrowed",
            remedy="start `run` or `agent` once to save the state again, stop it, and then release",
        )
    names = kubelet_names(kubelet)
    return SavedTree(names.root, names.driver)


def _is_static(host_root: Path, names: CgroupNames) -> bool:
    """Whether a kubelet has taken these containers' CPUs back."""
    kubelet = find_kubelet(None, host_root)
    return (
        kubelet is not None
        and kubelet.settings.policy is CpuPolicy.STATIC
        and kubelet_names(kubelet) == names
    )
