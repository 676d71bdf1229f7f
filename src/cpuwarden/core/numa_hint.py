"""The scheduler's choice, which travels with the pod: `app=2-5;sidecar=6`.

It names CPUs and not only NUMA nodes. Pods that were given disjoint CPUs then fit in any order.
"""

from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.ledger import Ledger
from cpuwarden.core.pods import Pod

__all__ = ["NUMA_HINT", "describe", "hinted_cpus"]


def describe(ledger: Ledger, uid: str) -> str:
    """The annotation's value for a pod that has just been placed; empty if it holds nothing."""
    return ";".join(f"{name}={cpus}" for name, cpus in ledger.tenants[uid].grants.items())


def hinted_cpus(pod: Pod, container: str) -> CpuSet:
    """Anyone who can write a pod can write the hint, so nonsense is no error and the result is unchecked."""
    for entry in pod.choices.get(NUMA_HINT, "").split(";"):
        name, _, cpus = entry.partition("=")
        if name == container:
            try:
                return CpuSet.parse(cpus)
            except InputError:
                break
    return NO_CPUS
