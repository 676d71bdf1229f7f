"""The ledger as a state file on which a kubelet with the static policy starts, with nothing moving."""

from itertools import islice

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.ledger import Ledger
from cpuwarden.core.settings import CpuPolicy, PolicyOption
from cpuwarden.core.wishes import exclusive_count
from cpuwarden.formats.checkpoint import render_checkpoint


def kubelet_checkpoint(ledger: Ledger) -> str:
    pools = ledger.pools
    # The kubelet insists that its file accounts for every online CPU, usable or not.
    shared = pools.topology.online - ledger.exclusive
    if PolicyOption.STRICT_RESERVATION in pools.settings.options:
        shared -= pools.reserved
    entries = {}
    for uid, tenant in ledger.tenants.items():
        grants = dict(tenant.grants)
        # A restarted kubelet admits each pod again, and would take more CPUs for an init container
        # without an entry, or refuse the pod. So the init container is entered on the pod's own.
        for container in tenant.pod.containers:
            count = exclusive_count(pools, tenant.pod, container)
            if container.name in tenant.finished and count and tenant.held:
                grants[container.name] = CpuSet.of(islice(tenant.held, count))
        if grants:
            entries[uid] = grants
    return render_checkpoint(CpuPolicy.STATIC, shared, entries)
