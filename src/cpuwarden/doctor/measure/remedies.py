"""For whatever got onto a container's CPUs, the next thing that would keep it off on this node."""

from dataclasses import dataclass
from typing import NamedTuple

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.notices import Mode
from cpuwarden.core.settings import ModeSetting, Settings
from cpuwarden.doctor.findings import GUARD
from cpuwarden.doctor.measure.consumers import PlacedBy
from cpuwarden.doctor.snapshot import Snapshot

_BOOT_ONLY = "No setting moves a CPU's own threads, timer and interrupts"
_ALREADY_ON = "The settings that keep it off are on. `cpuwarden status` lists what remains, with the cause."


class Remedy(NamedTuple):
    text: str
    setting: str | None = None
    avoidable: bool = True
    """Whether it should not happen on a node that is set up for isolation, whatever it was booted with."""


@dataclass(frozen=True)
class Remedies:
    node: Snapshot
    cpus: CpuSet
    may_be_partition: bool
    """Whether the kernel has partitions, and the container is none."""
    tickless: CpuSet
    command_line: str

    def against(self, placed_by: PlacedBy) -> Remedy:
        settings = self.node.warden or Settings()
        match placed_by:
            case PlacedBy.POD_CPUSET:
                return self._start() or self._partition(settings) or Remedy(_ALREADY_ON)
            case PlacedBy.HOST_CPUSET if not settings.isolate_host:
                return self._set("isolateHost")
            case PlacedBy.HOST_CPUSET:
                return self._start() or self._partition(settings) or Remedy(_ALREADY_ON)
            case PlacedBy.WORKQUEUE_MASK | PlacedBy.IRQ_MASK if not settings.isolate_irqs:
                return self._set("isolateIRQs")
            case PlacedBy.WORKQUEUE_MASK:
                return self._start() or Remedy(_ALREADY_ON)
            case PlacedBy.IRQ_MASK:
                return self._start() or self._managed_interrupts()
            case PlacedBy.NOTHING if self.cpus <= self.tickless:
                return Remedy(f"{_BOOT_ONLY}, and nohz_full is on already.", avoidable=False)
            case PlacedBy.NOTHING:
                arguments = "the boot arguments nohz_full= and rcu_nocbs="
                return Remedy(f"{_BOOT_ONLY}. Only {arguments} lessen them.", avoidable=False)
            case PlacedBy.HYPERVISOR:
                return Remedy("No setting helps: use a machine with dedicated CPUs.", avoidable=False)
            case PlacedBy.UNKNOWN:
                return Remedy("Who it was is not known; the other findings say who may run there.")

    def _start(self) -> Remedy | None:
        """None if cpuwarden is at work."""
        if self.node.mode in (Mode.GUARD, Mode.MANAGE):
            return None
        if self.node.warden is None:
            return Remedy(f"{GUARD}.", "mode")
        if self.node.warden.mode is ModeSetting.OBSERVE or self.node.mode is Mode.OBSERVE:
            return Remedy(f"Set mode: {'guard' if self.node.kubelet_pins else 'auto'} in cpuwarden.", "mode")
        return Remedy("Start cpuwarden again.")

    def _set(self, name: str) -> Remedy:
        start = self._start()
        return Remedy(f"{f'{start.text} Then set' if start else 'Set'} {name}: true in cpuwarden.", name)

    def _partition(self, settings: Settings) -> Remedy | None:
        if not self.may_be_partition or settings.kernel_partitions:
            return None
        # A new partition resets host processes' affinity, which is all that keeps them off isolcpus CPUs.
        if self.node.topology.isolated and not settings.isolate_host:
            return self._set("isolateHost")
        by_default = self.node.mode is Mode.MANAGE or settings.isolate_host
        return None if by_default and settings.kernel_partitions is None else self._set("kernelPartitions")

    def _managed_interrupts(self) -> Remedy:
        cause = "isolateIRQs is on, and the kernel lets nobody move some interrupts"
        if "managed_irq" in self.command_line:
            return Remedy(f"{cause}, such as those of queues that these CPUs use.", avoidable=False)
        return Remedy(f"{cause}. Only the boot argument isolcpus=managed_irq,CPUS helps.", avoidable=False)
