"""What a node would do with pods that come and go."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cpuwarden.core.admission import admit
from cpuwarden.core.annotations import idle_annotations
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.ledger import Ledger, Tenant
from cpuwarden.core.pods import Pod, Role
from cpuwarden.core.pools import Pools
from cpuwarden.core.refusal import Refusal
from cpuwarden.core.wishes import why_shared


class Arrival(NamedTuple):
    pod: Pod


class Departure(NamedTuple):
    uid: str
    name: str


Change = Arrival | Departure


class Step(NamedTuple):
    name: str
    shared: CpuSet
    """The shared pool once the step has settled."""
    pod: Pod | None = None
    """None for a departure."""
    refusal: Refusal | None = None
    granted: Mapping[str, CpuSet] = {}
    unpinned: Mapping[str, str] = {}
    """For each container of an admitted pod that lacks CPUs of its own: why, and what would change that."""
    preempted: tuple[str, ...] = ()


class Plan(NamedTuple):
    ledger: Ledger
    steps: Sequence[Step]
    warnings: Sequence[str]

    @property
    def refused(self) -> int:
        return sum(step.refusal is not None for step in self.steps)

    @property
    def assignments(self) -> dict[str, Mapping[str, CpuSet]]:
        tenants = self.ledger.tenants.values()
        return {pod_label(tenant.pod): tenant.grants for tenant in tenants if tenant.grants}


def make_plan(pools: Pools, changes: Sequence[Change], saved: Mapping[str, Mapping[str, CpuSet]]) -> Plan:
    """`saved` is what pods already hold, by UID and container. A refused pod is not tried again."""
    arriving = {change.pod.uid: change.pod for change in reversed(changes) if isinstance(change, Arrival)}
    node = _Node(pools, [_saved_tenant(pools, uid, held, arriving.get(uid)) for uid, held in saved.items()])
    steps = [
        node.add(change.pod) if isinstance(change, Arrival) else node.remove(change) for change in changes
    ]
    idle = [] if pools.like_kubelet else _idle_annotations(step.pod for step in steps if step.pod)
    return Plan(node.ledger, steps, idle + node.warnings)


def pod_label(pod: Pod) -> str:
    """A pod that is known only from saved state has no name but its UID."""
    return pod.full_name if pod.namespace else pod.uid


def _idle_annotations(pods: Iterable[Pod]) -> list[str]:
    """Replicas share their mistakes, so each is told once."""
    names: dict[str, list[str]] = {}
    for pod in pods:
        for warning in idle_annotations(pod):
            names.setdefault(warning, []).append(pod.full_name)
    return [
        f"{first} and {len(others)} more: {warning}" if others else f"{first}: {warning}"
        for warning, (first, *others) in names.items()
    ]


def _init_names(pod: Pod) -> list[str]:
    return [container.name for container in pod.containers if container.role is Role.INIT]


def _saved_tenant(pools: Pools, uid: str, held: Mapping[str, CpuSet], pod: Pod | None) -> Tenant:
    if pod is None:
        return Tenant.from_grants(uid, held)
    # The pod is running, so its init containers have finished. Only the kubelet lets them keep CPUs.
    finished = frozenset(name for name in _init_names(pod) if not (pools.like_kubelet and name in held))
    return Tenant(pod, {name: cpus for name, cpus in held.items() if name not in finished}, finished)


class _Node:
    def __init__(self, pools: Pools, tenants: Sequence[Tenant]) -> None:
        self.ledger = Ledger(pools)
        self.warnings: list[str] = []
        self._short: set[str] = set()
        """The pods that run with fewer CPUs than they ask for."""
        if tenants:
            self._refit(tenants)
        for uid, tenant in self.ledger.tenants.items():
            if tenant.shortfalls:
                self._short.add(uid)
                self.warnings += [
                    f"{pod_label(tenant.pod)}: {cause.message}" for cause in tenant.shortfalls.values()
                ]

    def add(self, pod: Pod) -> Step:
        if saved := self.ledger.tenants.get(pod.uid):
            return Step(pod.full_name, self.ledger.shared, pod, None, saved.grants, self._unpinned(saved))
        outcome = admit(self.ledger, pod)
        if isinstance(outcome, Refusal):
            if outcome.warning:
                self.warnings.append(f"{pod.full_name}: {outcome.warning}")
            return Step(pod.full_name, self.ledger.shared, pod, outcome)

        self.ledger = outcome.ledger
        tenant = self.ledger.tenants[pod.uid]
        if tenant.shortfalls:
            self._short.add(pod.uid)
        if not self.ledger.pools.like_kubelet:
            for name in _init_names(pod):
                self.ledger = self.ledger.finish_init(pod.uid, name)
        if outcome.preempted or self.ledger.tenants[pod.uid].held != tenant.held:
            self._mend_shortfalls()
        preempted = tuple(map(pod_label, outcome.preempted))
        unpinned = self._unpinned(tenant)
        return Step(pod.full_name, self.ledger.shared, pod, None, outcome.granted, unpinned, preempted)

    def remove(self, departure: Departure) -> Step:
        tenant = self.ledger.tenants.get(departure.uid)
        self.ledger = self.ledger.without(departure.uid)
        if tenant and tenant.grants:
            self._mend_shortfalls()
        return Step(departure.name, self.ledger.shared)

    def _unpinned(self, tenant: Tenant) -> dict[str, str]:
        reasons = {name: shortfall.message for name, shortfall in tenant.shortfalls.items()}
        for container in tenant.pod.containers:
            if container.name not in tenant.grants and container.name not in reasons:
                why = why_shared(self.ledger.pools, tenant.pod, container)
                reasons[container.name] = why or "it has finished"
        return reasons

    def _mend_shortfalls(self) -> None:
        """As `run` does once CPUs come free."""
        tenants = self.ledger.tenants
        self._short = {uid for uid in self._short if uid in tenants and tenants[uid].shortfalls}
        if self._short:
            self._refit(tenants.values())

    def _refit(self, tenants: Iterable[Tenant]) -> None:
        from cpuwarden.core.refit import refit

        refitted = refit(self.ledger.pools, tenants)
        self.ledger = refitted.ledger
        self.warnings += [
            f"{pod_label(move.pod)}: container {move.container} moves "
            f"from {move.before or 'the shared pool'} to {move.after or 'the shared pool'}: {move.cause}"
            for move in refitted.moves
        ]
