"""What a container asks for, from its pod's QoS class, its annotations and the node's settings."""

from dataclasses import dataclass, replace

from cpuwarden.core.annotations import (
    KEYS,
    NUMA_HINT,
    CoreKind,
    Cpus,
    Isolated,
    LoadBalancing,
    Moves,
    Smt,
    WhenFull,
    choice,
    key_in_force,
    parse_hint,
    wake_latency,
    wrong_value,
)
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.pods import Container, Pod, Qos, Resources, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.settings import CpuPolicy, NumaPolicy, PolicyOption, Settings

MAX_PINNED_CONTAINERS = 128
"""In one pod. Placing it takes time with the square of this, while other pods wait."""

_ROLES = {Role.INIT: "init container", Role.SIDECAR: "sidecar", Role.APP: "container"}


@dataclass(frozen=True, slots=True)
class CpuRequest:
    count: int = 0
    """Exclusive CPUs; none for a container in the shared pool."""
    numa: NumaPolicy = NumaPolicy.NONE
    whole_cores: bool = False
    smt: Smt | None = None
    """Set only by the annotation, which overrides the node's options."""
    kind: CoreKind | None = None
    isolated: Isolated | None = None
    mixed: bool = False
    may_run_shared: bool = False
    """Whether it starts in the shared pool, instead of being refused, when it cannot have its CPUs."""
    may_move: bool = True
    load_balanced: bool = True
    wake_latency_us: int | None = None
    """The longest that its CPUs may take to leave an idle state."""
    hint: CpuSet = NO_CPUS
    """Where the scheduler expects it."""
    fault: Refusal | None = None
    """Why it can be granted nothing. The other fields are as if a wrong annotation were absent."""

    @property
    def sort(self) -> tuple[NumaPolicy, Isolated | None, CoreKind | None]:
        """Under the pod scope, the containers that agree on this are aligned as one."""
        return self.numa, self.isolated, self.kind


_SHARED = CpuRequest()


def cpu_requests(pools: Pools, pod: Pod) -> dict[str, CpuRequest]:
    """What each of its containers asks for. This is the one place where a pod's annotations are read."""
    if pools.settings.policy is CpuPolicy.NONE or not may_want_cpus(pod):
        return dict.fromkeys(pod.places, _SHARED)
    # The pod-wide key is for the containers that qualify, and some may not be known yet.
    qualifying = pod.reported_qos is not None or pod.priority is None or any(map(_whole_cpus, pod.members))
    hints = parse_hint(pod)
    requests = {
        it.name: _request(pools, pod, it, qualifying, hints.get(it.name, NO_CPUS)) for it in pod.containers
    }
    pinned = [name for name, request in requests.items() if request.count]
    if len(pinned) > MAX_PINNED_CONTAINERS:
        problem = (
            f"{len(pinned)} containers ask for exclusive CPUs, and a pod may have {MAX_PINNED_CONTAINERS}"
        )
        fault = Refusal(Reason.UNEXPECTED, problem, "split the pod", permanent=True)
        requests |= {name: replace(requests[name], fault=fault) for name in pinned}
    return requests


def cpu_request(pools: Pools, pod: Pod, container: Container) -> CpuRequest:
    """One container's request, without what only the whole pod shows: its hint, and faults of the pod."""
    if pools.settings.policy is CpuPolicy.NONE:
        return _SHARED
    return _request(pools, pod, container, qualifying=True, hint=NO_CPUS)


def _request(pools: Pools, pod: Pod, container: Container, qualifying: bool, hint: CpuSet) -> CpuRequest:
    settings, name, heeded = pools.settings, container.name, pools.rules.heeds_pods
    if container.role is Role.EPHEMERAL or (pod.sandboxed and heeded):
        return _SHARED
    count = _whole_cpus(container) if pod.qos is Qos.GUARANTEED and not pod.pod_resources else 0
    whole_cores = PolicyOption.FULL_PCPUS_ONLY in settings.options
    critical = heeded and pod.critical
    if not heeded or pod.choices.keys() <= {NUMA_HINT}:
        request = CpuRequest(
            count,
            settings.numa_policy,
            whole_cores,
            may_run_shared=critical,
            hint=hint if heeded else NO_CPUS,
        )
        return request if count else _SHARED

    mode, smt = choice(pod, name, Cpus), choice(pod, name, Smt)
    denial = _denial(pools, pod, container, mode, qualifying)
    if mode is not None and denial is None:
        count = 0 if mode is Cpus.SHARED else _whole_cpus(container)
    if count and whole_cores and smt in (Smt.SPREAD, Smt.ANY) and not settings.allow_split_cores:
        problem = f"{key_in_force(pod, name, Smt)}: {smt} is not allowed under this node's full-pcpus-only"
        remedy = "set allowSplitCores in its settings, or remove the annotation"
        denial, smt = denial or Refusal(Reason.INVALID_ANNOTATION, problem, remedy, name), None
    request = CpuRequest(
        count=count,
        numa=choice(pod, name, NumaPolicy) or settings.numa_policy,
        whole_cores=smt is Smt.WHOLE_CORES if smt else whole_cores,
        smt=smt,
        kind=choice(pod, name, CoreKind),
        isolated=choice(pod, name, Isolated),
        mixed=mode is Cpus.MIXED and denial is None,
        may_run_shared=may_run_shared(pod, name),
        may_move=choice(pod, name, Moves) is not Moves.NEVER,
        hint=hint,
        fault=wrong_value(pod, name) or denial,
    )
    return _with_low_latency(request, settings, pod, name) if count else request


def granted_request(settings: Settings, pod: Pod, container: str, count: int) -> CpuRequest:
    """For a static kubelet's grant, where only the annotations that choose no CPUs apply."""
    if not pod.choices:
        return CpuRequest(count)
    request = CpuRequest(count, fault=wrong_value(pod, container, [LoadBalancing]))
    return _with_low_latency(request, settings, pod, container)


def _with_low_latency(request: CpuRequest, settings: Settings, pod: Pod, container: str) -> CpuRequest:
    balanced = choice(pod, container, LoadBalancing) is not LoadBalancing.DISABLED
    key, latency_us = wake_latency(pod, container)
    if balanced and latency_us is None:
        return request
    if not settings.allow_low_latency:
        key = key if balanced else key_in_force(pod, container, LoadBalancing)
        problem = f"{key} is not allowed on this node"
        remedy = "set allowLowLatency in its settings, or remove the annotation"
    elif request.mixed and not balanced:
        problem = f"{key_in_force(pod, container, LoadBalancing)}: disabled needs CPUs that nobody shares"
        remedy = "use exclusive in place of mixed, or remove the annotation"
    else:
        return replace(request, load_balanced=balanced, wake_latency_us=latency_us)
    denial = Refusal(Reason.INVALID_ANNOTATION, problem, remedy, container)
    return replace(request, fault=request.fault or denial)


def may_run_shared(pod: Pod, container: str) -> bool:
    return pod.critical or choice(pod, container, WhenFull) is WhenFull.SHARED


def may_want_cpus(pod: Pod) -> bool:
    """False only for a pod that is shared under all settings, which is most pods."""
    return bool(pod.choices) or (pod.qos is Qos.GUARANTEED and any(map(_whole_cpus, pod.members)))


def exclusive_count(pools: Pools, pod: Pod, container: Container) -> int:
    return cpu_request(pools, pod, container).count


def why_shared(pools: Pools, pod: Pod, container: Container) -> str:
    """Why a container asks for no exclusive CPUs, and what would change that. Empty if it does ask."""
    request = cpu_request(pools, pod, container)
    if request.count:
        return ""
    if pools.settings.policy is CpuPolicy.NONE:
        return "the CPU manager policy is none; set cpuManagerPolicy to static"
    if container.role is Role.EPHEMERAL:
        return "an ephemeral container is always shared"
    if pod.sandboxed and pools.rules.heeds_pods:
        return "the pod runs in a sandbox such as gVisor or Kata, whose threads would not use CPUs of its own"
    if request.fault:
        return request.fault.message
    mode = choice(pod, container.name, Cpus) if pools.rules.heeds_pods else None
    if mode is Cpus.SHARED:
        return f"it opts out with {key_in_force(pod, container.name, Cpus)}: shared"
    # Whoever asks for so little means to share, and needs no advice.
    if 0 < (millicpu := container.resources.requests.millicpu) < 1000:
        return f"it requests {millicpu}m, less than one CPU"
    if mode is None and (cause := _why_not_guaranteed(pod)):
        return cause
    return "; ".join(_not_whole(container))


def _whole_cpus(container: Container) -> int:
    cpus, fraction = divmod(container.resources.requests.millicpu, 1000)
    return 0 if fraction else cpus


def _not_whole(container: Container) -> tuple[str, str]:
    millicpu = container.resources.requests.millicpu
    if not millicpu:
        return "it requests no CPU", "request a whole number of CPUs"
    below = millicpu // 1000
    return (
        f"{millicpu}m is not a whole number of CPUs",
        f"ask for {f'{below} or ' if below else ''}{below + 1}",
    )


def _denial(
    pools: Pools, pod: Pod, container: Container, mode: Cpus | None, qualifying: bool
) -> Refusal | None:
    """Why the container may not have the CPUs that `cpuwarden/cpus` asks for.

    `qualifying` says whether the pod has, or may yet have, a container with a whole-CPU request.
    """
    if mode is None or mode is Cpus.SHARED:
        return None
    key = key_in_force(pod, container.name, Cpus)
    if not _whole_cpus(container):
        if key == KEYS[Cpus] and qualifying:
            return None
        cause, remedy = _not_whole(container)
        problem = f"needs a whole-CPU request, and in container {container.name} {cause}"
        if container.resources.requests.millicpu < 1000:
            remedy = "remove the annotation, or request whole CPUs if the container needs its own"
    elif mode is Cpus.MIXED and not pools.settings.allow_mixed:
        problem, remedy = "is not allowed on this node", "set allowMixed in its settings, or use exclusive"
    elif pod.qos is not Qos.GUARANTEED and not pools.settings.allow_burstable_exclusive:
        problem = "is not allowed in a Burstable pod on this node"
        remedy = "set allowBurstableExclusive in its settings, or make the pod Guaranteed"
    else:
        return None
    return Refusal(Reason.INVALID_ANNOTATION, f"{key}: {mode} {problem}", remedy, container.name)


def _why_not_guaranteed(pod: Pod) -> str:
    if pod.pod_resources:
        return "pod-level resources switch exclusive CPUs off; set resources on the containers alone"
    if pod.qos is Qos.GUARANTEED:
        return ""
    if pod.qos is Qos.BEST_EFFORT:
        return "the pod has no requests or limits, so it is BestEffort; set CPU and memory limits"
    remedy = "give every container CPU and memory limits equal to its requests"
    if container := pod.unguaranteed:
        culprit = f"{_ROLES[container.role]} {container.name}"
        return f"{culprit} {_flaw(container.resources)}, so the pod is Burstable; {remedy}"
    return f"the pod is Burstable; {remedy}"


def _flaw(resources: Resources) -> str:
    requests, limits = resources.requests, resources.limits
    if not limits.millicpu and not limits.memory_bytes:
        return "has no limits"
    if not limits.millicpu or not limits.memory_bytes:
        return f"has no {'memory' if limits.millicpu else 'CPU'} limit"
    if requests.millicpu != limits.millicpu:
        return f"requests {requests.millicpu}m of CPU with a limit of {limits.millicpu}m"
    return "has a memory request that differs from its limit"
