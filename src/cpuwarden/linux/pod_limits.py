"""The weight, quota and memory limit of each level, as the kubelet sets them."""

from collections.abc import Iterable
from dataclasses import replace

from cpuwarden.core.pods import Amount, Container, Pod, Qos, Resources
from cpuwarden.core.settings import Settings
from cpuwarden.linux.cgroup_limits import Limits, quota_for, shares_for


def node_limits(allocatable: Amount) -> Limits:
    return Limits(shares_for(allocatable.millicpu), memory_bytes=allocatable.memory_bytes or None)


def qos_limits(qos: Qos, pods: Iterable[Pod]) -> Limits:
    return Limits(shares_for(sum(pod.requests.millicpu for pod in pods if pod.qos is qos)))


def pod_limits(pod: Pod, settings: Settings, *, lift_quota: bool) -> Limits:
    return _limits(pod.requests.millicpu, _ceiling(pod), settings, lift_quota)


def container_limits(container: Container, settings: Settings, *, lift_quota: bool) -> Limits:
    return _limits(container.resources.requests.millicpu, container.resources.limits, settings, lift_quota)


def _limits(millicpu: int, ceiling: Amount, settings: Settings, lift_quota: bool) -> Limits:
    has_quota = settings.cfs_quota and not lift_quota
    return Limits(
        cpu_shares=shares_for(millicpu),
        quota_us=quota_for(ceiling.millicpu, settings.cfs_period_us) if has_quota else None,
        period_us=settings.cfs_period_us,
        memory_bytes=ceiling.memory_bytes or None,
    )


def _ceiling(pod: Pod) -> Amount:
    """A pod has a limit if it sets one as a whole, or if every container does."""
    each = [container.resources.limits for container in pod.containers]
    # Limits add up over init containers and sidecars by the same rule as requests.
    as_requests = tuple(
        replace(container, resources=Resources(container.resources.limits)) for container in pod.containers
    )
    summed = Pod(pod.uid, pod.namespace, pod.name, as_requests).requests
    whole = pod.pod_resources.limits if pod.pod_resources else Amount()
    millicpu = whole.millicpu or (summed.millicpu if all(limit.millicpu for limit in each) else 0)
    memory = whole.memory_bytes or (summed.memory_bytes if all(limit.memory_bytes for limit in each) else 0)
    return Amount(
        millicpu and millicpu + pod.overhead.millicpu, memory and memory + pod.overhead.memory_bytes
    )
