"""Writes cpuwarden's grants as a checkpoint, on which a static kubelet can take the node over."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from cpuwarden.core.assignments import Assignments
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.pods import Container, Pod, Qos, Role
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import CpuPolicy, NumaScope, PolicyOption, Settings
from cpuwarden.kubelet.checkpoint import FILE_NAME, objection, parse_checkpoint, render_checkpoint
from cpuwarden.kubelet.entries import Claim, fit_entries


def kubelet_checkpoint(assignments: Assignments) -> str:
    """A file on which a static kubelet takes over with every pod still running, or else `WardenError`."""
    topology, reserved = assignments.pools.topology, assignments.pools.reserved
    settings = replace(assignments.pools.settings, policy=CpuPolicy.STATIC)
    # The kubelet chooses among all online CPUs. If it refuses the settings, no choice is known.
    with suppress(InputError):
        reserved = derive_pools(topology, settings, like_kubelet=True).reserved
    claims = {uid: _claims_of(each.pod, each.grants, settings) for uid, each in assignments.pods.items()}
    fitted = fit_entries(topology, settings, reserved, claims, assignments.pools.usable)
    refused = {uid: [cause] for uid, cause in fitted.refused.items()}
    if PolicyOption.FULL_PCPUS_ONLY in settings.options:
        threads = len(topology.online) // len(topology.cores)
        # Kubelet 1.34 wants room for a container before it sees that the container has its CPUs already.
        free = len(fitted.shared - CpuSet.union(core for core in topology.cores if core & reserved))
        for uid, each in assignments.pods.items():
            counts = [_kubelet_count(each.pod, it) for it in each.pod.containers if each.pod.namespace]
            if any(count % threads for count in counts):
                refused.setdefault(uid, []).append("full-pcpus-only forbids its request")
            elif (largest := max(counts, default=0)) > free and not assignments.pools.like_kubelet:
                need = f"under full-pcpus-only it needs {largest} more CPUs free to be admitted again"
                refused.setdefault(uid, []).append(f"{need}, and {free} would be")
    if refused:
        pods = [f"{assignments.pods[uid].pod.full_name} ({', '.join(why)})" for uid, why in refused.items()]
        raise WardenError(
            f"a static kubelet would end these running pods: {', '.join(pods)}",
            remedy="move them, or other pods with exclusive CPUs, to another node first",
        )
    text = render_checkpoint(CpuPolicy.STATIC, fitted.shared, fitted.grants)
    if cause := objection(parse_checkpoint(text, FILE_NAME), settings, topology.online, reserved):
        raise WardenError(f"the kubelet would refuse the file: {cause}", remedy="check its reservation")
    return text


def _kubelet_count(pod: Pod, container: Container) -> int:
    """How many CPUs the kubelet grants it, whatever its annotations say."""
    whole, fraction = divmod(container.resources.requests.millicpu, 1000)
    return whole if pod.qos is Qos.GUARANTEED and not pod.pod_resources and not fraction else 0


def _claims_of(pod: Pod, grants: Mapping[str, CpuSet], settings: Settings) -> list[Claim]:
    """Init containers come last, so that they borrow from the others."""
    counts = {each.name: _kubelet_count(pod, each) for each in pod.containers}
    inits = frozenset(each.name for each in pod.containers if each.role is Role.INIT)
    # In pod scope the sizes of all entries are compared, even of those that the kubelet would not make.
    exact = settings.numa_policy.binding and settings.numa_scope is NumaScope.POD and any(counts.values())
    claims = [Claim(name, len(cpus), cpus) for name, cpus in grants.items() if name not in counts]
    earlier_sidecars: set[str] = set()
    sharers = {name: set(inits) for name in counts}
    for each in pod.containers:
        if each.role is Role.SIDECAR:
            earlier_sidecars.add(each.name)
        elif each.role is Role.INIT:
            sharers[each.name] = set(counts) - earlier_sidecars
    for each in sorted(pod.containers, key=lambda each: each.name in inits):
        cpus = grants.get(each.name, NO_CPUS)
        if size := counts[each.name] or (0 if exact else len(cpus)):
            claims.append(Claim(each.name, size, cpus, frozenset(sharers[each.name]), each.device_nodes))
    return claims
