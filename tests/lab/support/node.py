"""A whole node, for the tests of one module to share."""

from dataclasses import dataclass

from tests.lab.support.agent import Agent
from tests.lab.support.containerd import Containerd, running_containers
from tests.lab.support.kubelet import Kubelet
from tests.lab.support.pods import MANIFESTS, remove_pods
from tests.lab.support.waiting import wait_for_value


@dataclass
class Node:
    containerd: Containerd
    kubelet: Kubelet
    agent: Agent

    def start(self):
        """Starts what is not running."""
        for daemon in (self.containerd, self.kubelet, self.agent):
            if not daemon.is_alive():
                daemon.start()
        return self

    def keep_only(self, pods, shared, pinned=()):
        """Undoes what a test did, so that the next finds these pods and this shared pool."""
        self.start()
        remove_pods(*{manifest.stem for manifest in MANIFESTS.glob("*.json")} - set(pods))
        wait_for_value(lambda: self.agent.status()["shared"], shared)
        # The status has the new pool a moment before the kernel has.
        wait_for_value(lambda: cpus_of_all_but(*pinned), {shared})
        self.agent.finish_pass()


def cpus_by_container():
    """Every running container's CPUs, pause containers too, by "pod/name"."""
    return {f"{each.pod}/{each.name}": each.cpus for each in running_containers()}


def cpus_of_all_but(*pinned):
    """The distinct CPU sets of all other containers."""
    return {cpus for name, cpus in cpus_by_container().items() if name not in pinned}
