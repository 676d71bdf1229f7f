"""The pools as the machine, the root cgroup and the settings now make them."""

from collections.abc import Callable

from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import WardenError
from cpuwarden.core.pools import Pools, derive_pools
from cpuwarden.core.settings import Settings
from cpuwarden.core.topology import Topology
from cpuwarden.linux.filetree import FileTree
from cpuwarden.linux.sysfs import read_topology


class LiveTopology:
    """Reads the whole machine again only when the list of online CPUs has changed."""

    def __init__(self, tree: FileTree) -> None:
        self._tree = tree
        self._online = self._read_online()
        self._topology = read_topology(tree)

    def __call__(self) -> Topology:
        online = self._read_online()
        if online != self._online:
            self._topology = read_topology(self._tree)
            self._online = online
        return self._topology

    def _read_online(self) -> str | None:
        return self._tree.read("/sys/devices/system/cpu/online")


class PoolSource:
    def __init__(
        self, settings: Settings, topology: Callable[[], Topology], root_cpus: Callable[[], CpuSet | None]
    ) -> None:
        self._topology = topology
        self._root_cpus = root_cpus
        self._root = root_cpus()
        self._pools = derive_pools(topology(), settings, self._root)
        self._ever_in_root = NO_CPUS
        self._unplugged = NO_CPUS
        self._trouble: str | None = None

    @property
    def notes(self) -> list[str]:
        notes = [*self._pools.warnings, *filter(None, [self._trouble])]
        if self._root is not None and (missing := self._unplugged & self._pools.topology.online - self._root):
            notes.append(
                f"CPUs {missing} are online again, but cgroup v1 did not give them back to the root cgroup; "
                "add them to its cpuset.cpus and to its ancestors', from the top down"
            )
        return notes

    def reconfigure(self, settings: Settings) -> None:
        """Raises `WardenError`, and changes nothing, if the settings do not fit the machine."""
        self._pools = derive_pools(self._pools.topology, settings, self._root)

    def current(self) -> Pools:
        """The same object for as long as nothing changes. If no pools can be made, the last ones stay."""
        try:
            topology, root = self._topology(), self._root_cpus()
            self._ever_in_root |= self._root or NO_CPUS
            self._unplugged = (self._unplugged | self._ever_in_root - topology.online) - (root or NO_CPUS)
            if topology is not self._pools.topology or root != self._root:
                self._pools = derive_pools(topology, self._pools.settings, root)
                self._root = root
            self._trouble = None
        except (WardenError, OSError) as error:
            self._trouble = f"keeping the earlier CPU pools: {error}"
        return self._pools
