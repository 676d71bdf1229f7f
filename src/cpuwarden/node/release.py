"""`release`: undo all that cpuwarden set on the node."""

from contextlib import suppress
from pathlib import Path

from cpuwarden.core.cgroup_names import CgroupNames
from cpuwarden.core.cgroup_tree import Level, Method, Needs, Target
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.cpuset_writes import order_writes
from cpuwarden.core.errors import WardenError
from cpuwarden.core.settings import CgroupDriver, CpuPolicy
from cpuwarden.formats.settings import KubeletSettings
from cpuwarden.formats.state import SavedState, SavedTree
from cpuwarden.linux.cgroup_mounts import find_cgroups
from cpuwarden.linux.cgroupfs import Cgroups
from cpuwarden.linux.cpusets import effective_cpus
from cpuwarden.linux.kubelet import find_kubelet
from cpuwarden.linux.systemd import Systemd, booted_with_systemd
from cpuwarden.node.cpus_files import CpusFiles
from cpuwarden.node.enforcement import Outcome
from cpuwarden.node.fences import Fences
from cpuwarden.node.isolation.isolator import Isolator
from cpuwarden.node.quotas import Quotas
from cpuwarden.node.state import StateStore, lock_state_dir

_SYSTEMD_TIMEOUT_S = 20.0


def release_node(state_dir: Path, host_root: Path) -> list[str]:
    """Returns the lines of a report. It acts only on the tree that the state names."""
    if not state_dir.is_dir():
        return [f"nothing to release: cpuwarden has never run with the state folder {state_dir}"]
    with lock_state_dir(state_dir):
        store = StateStore(state_dir)
        saved = store.load()
        cgroups = find_cgroups()
        names = CgroupNames(saved.tree.driver, saved.tree.root) if saved.tree else None
        systemd = (
            Systemd(timeout_s=_SYSTEMD_TIMEOUT_S, version=cgroups.version)
            if cgroups and booted_with_systemd()
            else None
        )
        lines = Isolator(state_dir, cgroups, names, systemd).release()
        if cgroups is None or names is None or saved.tree is None:
            return [*lines, f"no cgroups to release: the state in {state_dir} names none"]
        keep_containers = _is_static(find_kubelet(None, host_root), names)
        lines += release_tree(cgroups, systemd, saved.tree, keep_containers=keep_containers)
        if not keep_containers:
            CpusFiles(state_dir).set_all(effective_cpus(cgroups, names.root) or NO_CPUS)
        store.save(SavedState())
        return lines


def _is_static(kubelet: KubeletSettings | None, names: CgroupNames) -> bool:
    """Whether a kubelet has taken these containers' CPUs back."""
    if kubelet is None or kubelet.settings.policy is not CpuPolicy.STATIC:
        return False
    return CgroupNames.for_setting(kubelet.settings.cgroup_driver, kubelet.settings.cgroup_root) == names


def release_tree(
    cgroups: Cgroups, systemd: Systemd | None, saved: SavedTree, *, keep_containers: bool
) -> list[str]:
    """Raises `WardenError` if something could not be put back; the state then stays for another try."""
    names = CgroupNames(saved.driver, saved.root)
    everything = effective_cpus(cgroups, names.root) or NO_CPUS
    needs = Needs(names, cgroups.version, everything, everything, {}, owns_kubepods=False)
    fences = Fences(cgroups, names, systemd, saved.choices)
    tree = fences.observe(needs, thorough=True)
    if tree is None:
        return [f"no cgroups to release: {names.kubepods} is gone"]
    ours = [Level.QOS, Level.POD] if keep_containers else [Level.QOS, Level.POD, Level.CONTAINER]
    for target in tree.walk():
        if keep_containers and target.level in (Level.CONTAINER, Level.WORKLOAD):
            target.method = Method.LEAVE
    errors = [str(error) for error in fences.write_all(order_writes(tree, everything)).values()]
    lines = [f"opened the fences beneath {names.kubepods} to CPUs {everything}"]
    if cgroups.version == 2:
        lines += _clear(
            cgroups, fences, [target for target in tree.walk() if target.level in ours], everything
        )
    if keep_containers:
        lines.append("left the containers' cpusets and quotas to the kubelet, whose policy is static")
    else:
        outcome = Outcome()
        units = systemd if names.driver is CgroupDriver.SYSTEMD else None
        Quotas(cgroups, units, saved.lifted_quotas).enforce({}, lambda: None, outcome)
        errors += [fault.message for fault in outcome.faults]
        lines.append(f"put back {outcome.writes} CPU quotas")
        if units and any(path.endswith(".scope") for path in saved.lifted_quotas):
            lines.append(
                "containers that were created pinned keep those CPUs and no quota in their scope units, "
                "which systemd applies again at a daemon-reload; restart them to be rid of that"
            )
    errors += filter(None, [fences.systemd_trouble])
    if errors:
        raise WardenError(f"not everything was released: {errors[0]}", remedy="put that right and try again")
    return lines


def _clear(cgroups: Cgroups, fences: Fences, targets: list[Target], everything: CpuSet) -> list[str]:
    """On v2 the default is an empty cpuset, which the kernel refuses a cgroup that has tasks."""
    explicit = []
    for target in reversed(targets):
        path = target.cgroup.path
        if not target.cgroup.configured and target.method is not Method.SET:
            continue
        fences.tell_systemd(path, NO_CPUS)
        with suppress(OSError):
            cgroups.cpuset.write(path, "cpuset.cpus", "")
        with suppress(OSError):
            if cgroups.cpuset.read(path, "cpuset.cpus"):
                explicit.append(f"{path} has tasks, so its cpuset must stay explicit, as {everything}")
    return explicit[::-1]
