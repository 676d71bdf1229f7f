"""The CPU manager that `run` and `agent` share, in every mode. It alone changes the node's state.

Each report goes the same way: `_decide` asks the core, `_enforce` makes the kernel agree, and a snapshot
records the result. A call that a container's start depends on enforces what that start needs before it
returns. The rest waits for `reconcile`, so that a burst of reports costs one pass.
"""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from cpuwarden.core.assignments import WAITING, Assignments
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.decide import Decision, Event, NodeReported, PodRemoved, decide
from cpuwarden.core.notices import ConditionId, Mode
from cpuwarden.core.pods import Qos
from cpuwarden.core.refusal import Reason, Refusal
from cpuwarden.core.request import exclusive_count, may_run_shared
from cpuwarden.core.settings import CpuPolicy, ModeSetting
from cpuwarden.formats.state import SavedPod, SavedState
from cpuwarden.logs import fields
from cpuwarden.node.enforce.controller import Desired, Fault, Partitioning, Pass, Reach, Release
from cpuwarden.node.enforce.cpus_files import cpus_to_tell
from cpuwarden.node.enforce.enforcer import Enforcer
from cpuwarden.node.events import Announcer
from cpuwarden.node.inputs import Grants, Inputs
from cpuwarden.node.reports import kubelet_reported, pod_reported
from cpuwarden.node.snapshot import Key, Snapshot
from cpuwarden.node.store import SavedGrants, StateStore
from cpuwarden.runtimes.contract import Instance, LivePod, Phase, Placement
from cpuwarden.runtimes.deadline import Deadline

log = logging.getLogger(__name__)

SLICE_S = 0.2
"""A pass between replies holds up a request that arrives meanwhile for no longer than this."""

# What the disk, and the worker, may each take of the time that is left.
_SAVE_SHARE, _WORKER_SHARE = 0.4, 0.5
_UNFINISHED = "other cgroups are still being moved off them"


class NodeManager:
    """Implements `runtimes.contract.Manager`."""

    def __init__(
        self,
        inputs: Inputs,
        enforcer: Enforcer,
        store: StateStore,
        saved: SavedState,
        announcer: Announcer,
        *,
        dry_run: bool = False,
    ) -> None:
        self.inputs = inputs
        self.enforcer = enforcer
        self.wake: Callable[[], None] = lambda: None
        """Asks for a `reconcile` soon."""
        self._store = store
        self._announcer = announcer
        self._dry_run = dry_run
        self._state = saved
        self._saved = SavedGrants(saved.pods, enforcer.cpus.pinned_to)
        self.assignments = Assignments(inputs.pools)
        self._pods: Mapping[str, LivePod] = {}
        """The runtime's last report of each."""
        self._mode, self._follows_kubelet = inputs.mode, inputs.follows_kubelet
        self._kubelet_grants: Grants | None = None
        self._synchronized = self._connected = False
        self._decided = False
        """Whether every pod has been decided on once in this mode. Before that, all would look shared."""
        self._undecided: dict[str, None] = {}
        """The pods whose last reports an error kept from being decided on."""
        self._vetoes: Mapping[Key, Refusal] = {}
        self._late: frozenset[str] = frozenset()
        """The instances that ran before they had their CPUs."""
        self._sandboxed: Mapping[str, str] = {}
        """By pod UID, the instance whose processes run outside its cgroup."""
        self._enforced: Desired | None = None
        self._last_pass: Pass | None = None
        self._faults: Sequence[Fault] = ()
        self._look_everywhere = True
        self._look_again = False
        self.snapshot = self._take_snapshot()

    @property
    def chooses_cpus(self) -> bool:
        return self._mode is Mode.MANAGE

    @property
    def observes(self) -> bool:
        return self._mode is Mode.OBSERVE

    def synchronize(self, pods: Sequence[LivePod], deadline: Deadline | None = None) -> None:
        before, self._pods = self._pods, {live.pod.uid: live for live in pods}
        for uid in before.keys() - self._pods.keys():
            self._forget(uid)
        changed = [uid for uid in {**before, **self._pods} if before.get(uid) != self._pods.get(uid)]
        self._look_everywhere |= not self._connected
        self._synchronized = self._connected = True
        self._decide_for([*changed, *self._undecided])
        if self._look_everywhere:
            self.reconcile(deadline=deadline)
        self.wake()

    def disconnected(self) -> None:
        self._connected = False
        self.snapshot = self._take_snapshot()

    def update_pod(self, live: LivePod, deadline: Deadline | None = None) -> None:
        self._accept(live)
        if deadline and self._writes:
            # A new pause process may have nothing above it that keeps it off exclusive CPUs.
            self._enforce(Reach.POD, deadline, live.pod.uid)

    def remove_pod(self, uid: str) -> None:
        self._pods = {other: live for other, live in self._pods.items() if other != uid}
        self._forget(uid)
        self._decide_for([uid])
        self.wake()

    def place(self, live: LivePod, instance: Instance, deadline: Deadline) -> Placement | Refusal:
        uid, name = live.pod.uid, instance.name
        self._accept(live, created=instance)
        if not self._writes:
            return self._hands_off(instance)
        record = self.assignments.record(uid, name)
        if record is None:
            refusal = self._while_guessed(live, name)
        elif record.state is WAITING:
            refusal = record.shortfall
        else:
            # A static kubelet grants CPUs before the pod's annotations are known here.
            refusal = record.request.fault if self._follows_kubelet and not live.pod.critical else None
        cpus = self._cpuset_at_creation(instance)
        refusal = refusal or self._clear_the_way(live, instance, deadline, explicit=cpus is not None)
        if refusal:
            others = tuple(other for other in live.instances if other.name != name)
            self._pods = {**self._pods, uid: replace(live, instances=others)}
            return self._refuse(live, name, refusal)
        self._vetoes = {key: veto for key, veto in self._vetoes.items() if key != (uid, name)}
        return self._placement(instance, cpus, deadline)

    def confirm(self, live: LivePod, instance: Instance, deadline: Deadline) -> Refusal | None:
        self._accept(live)
        if not self._writes:
            return None
        uid = live.pod.uid
        own = self._enforce(Reach.POD, deadline, uid)
        faults = [*self._faults, *(own.faults if own else ())]
        if self.assignments.held(uid, instance.name):
            # Host services leave through the worker, and systemd must not put an older cpuset back later.
            self.enforcer.worker.wait(deadline.share(_WORKER_SHARE))
            # A start that fails can end its pod for good, so only a fault that was read counts, not a delay.
            run = self._enforce(Reach.EXCLUSIVE, deadline, uid)
            faults = run.faults if run else faults
        refusal = self._veto(live, instance, faults)
        return refusal and self._refuse(live, instance.name, refusal)

    def resize(self, live: LivePod, instance: Instance, cpus: CpuSet, deadline: Deadline) -> Placement:
        self._accept(live)
        if not self._writes:
            return self._hands_off(instance)
        if not self._is_enforced():
            self._enforce(Reach.GRANT, deadline, live.pod.uid)
        # Whoever learns that the resize is done must find the new CPUs in the file.
        self.enforcer.files.wait(deadline.share(_SAVE_SHARE))
        # The cpuset in the runtime's stored spec may by now be another container's.
        allowed = self._cpuset(instance, cpus) if cpus else cpus
        return Placement(None if allowed == cpus else allowed, self._lifts_quota(instance))

    def reconcile(self, *, thorough: bool = False, deadline: Deadline | None = None) -> None:
        """One pass over the node, or as much of one as the time allows. It wakes itself for the rest."""
        if not self._synchronized:
            return
        self._decide_for(())
        pool_grew = self._enforced is None or not self.assignments.shared <= self._enforced.assignments.shared
        # Child cgroups that follow their parents back up, and the cause of a fault, can be anywhere.
        # A pass that is under way has read some cgroups before whatever asks for this one.
        self._look_again |= thorough and self.enforcer.is_paused
        self._look_everywhere |= thorough or pool_grew or bool(self._faults)
        reach = Reach.EVERYTHING if self._look_everywhere else Reach.EXCLUSIVE
        deadline = deadline or Deadline(SLICE_S)
        if self._writes:
            run = self._enforce(reach, deadline)
        elif self._follows_kubelet and not self.inputs.blind and not self._dry_run:
            run = self.enforcer.preview(Pass(self._desired(), Reach.EVERYTHING), deadline)
        else:
            run = Pass(self._desired())
        if run is None:
            self.wake()
        else:
            self._conclude(run)
        self.snapshot = self._take_snapshot()
        if not self._dry_run:
            self._announcer.announce(self.snapshot)

    def preview(self) -> Pass:
        """What a pass would write now."""
        run = Pass(self._desired())
        self.enforcer.preview(run, Deadline(math.inf))
        return run

    def forget_restored(self) -> None:
        """Pods that have not come back by now since the start will not."""
        self._saved.restored.clear()

    def _accept(self, live: LivePod, created: Instance | None = None) -> None:
        self._pods = {**self._pods, live.pod.uid: live}
        self._decide_for([live.pod.uid], created)
        self.wake()

    def _forget(self, uid: str) -> None:
        self._saved.restored.pop(uid, None)
        self._vetoes = {key: veto for key, veto in self._vetoes.items() if key[0] != uid}
        self._announcer.forget(uid)

    def _decide(self, event: Event) -> Decision:
        decision = decide(self.assignments, event)
        self.assignments = decision.assignments
        self._announcer.moved(decision.moves)
        return decision

    def _decide_for(self, uids: Collection[str], created: Instance | None = None) -> None:
        """Bring the assignments up to date with these pods, and with whatever else has changed."""
        if not self._synchronized:
            return
        inputs = self.inputs
        inputs.refresh()
        if (inputs.mode, inputs.follows_kubelet) != (self._mode, self._follows_kubelet):
            self._change_mode()
        uids = dict.fromkeys(uids if self._decided else [*self._pods, *uids])
        self._undecided |= uids
        if self._follows_kubelet:
            self._follow_kubelet(uids, created)
        else:
            self._choose(uids)
        self._undecided = {uid: None for uid in self._undecided if uid not in uids}
        self._decided = True

    def _change_mode(self) -> None:
        """It starts again from the kernel and the saved state, as a new process would."""
        self._mode, self._follows_kubelet = self.inputs.mode, self.inputs.follows_kubelet
        log.info("the mode has changed", extra=fields(mode=self._mode))
        self._saved = SavedGrants(self._state.pods, self.enforcer.cpus.pinned_to)
        self.assignments = Assignments(self.inputs.pools)
        self._kubelet_grants = self._enforced = self._last_pass = None
        self._faults, self._vetoes, self._late = (), {}, frozenset()
        self._decided, self._look_everywhere = False, True
        self.wake()

    def _choose(self, uids: Collection[str]) -> None:
        pools, before, reports = self.inputs.pools, self.assignments, []
        for uid in uids:
            if (live := self._pods.get(uid)) is None:
                self._decide(PodRemoved(uid))
                continue
            if report := pod_reported(self._as_seen(live), before.pods.get(uid), pools, self._saved):
                reports.append(report)
        if len(reports) == 1 and pools is before.pools:
            self._decide(reports[0])
        elif reports or pools is not before.pools:
            # Where two claim one CPU the earlier keeps it, and what was saved has the better claim.
            reports.sort(key=lambda it: (it.pod.uid not in self._saved.restored, not it.claims))
            self._decide(NodeReported(pools, reports))
        for uid in (report.pod.uid for report in reports):
            self._late |= self._pinned_late(self._pods[uid]) - self.snapshot.decided_instances(uid)

    def _as_seen(self, live: LivePod) -> LivePod:
        empty = self._sandboxed.get(live.pod.uid)
        if empty and any(it.id == empty and it.phase is Phase.RUNNING for it in live.instances):
            return replace(live, pod=replace(live.pod, sandboxed=True))
        return live

    def _pinned_late(self, live: LivePod) -> set[str]:
        """Those of a pod's instances that have been running without their CPUs."""
        saved, late = self._saved.of(live.pod.uid), set()
        for instance in live.instances:
            held = self.assignments.held(live.pod.uid, instance.name)
            if held and instance.phase is Phase.RUNNING:
                if saved.cgroups.get(instance.name) == instance.cgroup:
                    in_time = instance.name not in saved.late
                else:
                    in_time = bool(self._saved.found(live, instance.name, len(held)))
                late |= set() if in_time else {instance.id}
        return late

    def _follow_kubelet(self, uids: Collection[str], created: Instance | None) -> None:
        kubelet, pools, state = self.inputs.kubelet, self.inputs.pools, self.assignments
        assert kubelet is not None
        if created and created.cpus:
            pod = self._pods[created.pod_uid].pod
            container = pod.container(created.name)
            whole = container and container.resources.requests.millicpu == 1000 * len(created.cpus)
            if whole and pod.qos is Qos.GUARANTEED and not pod.pod_resources:
                kubelet.witness(pod.uid, created.name, created.cpus)
        earlier = self._kubelet_grants
        if earlier is not kubelet.grants or pools is not state.pools or not earlier.keys().isdisjoint(uids):
            uids = dict.fromkeys([*(earlier or ()), *kubelet.grants, *uids])
        if uids or pools is not state.pools:
            pods = {uid: self._as_seen(self._pods[uid]) for uid in uids if uid in self._pods}
            self._decide(kubelet_reported(state, pools, uids, pods, kubelet, self._saved))
        self._kubelet_grants = kubelet.grants

    @property
    def _writes(self) -> bool:
        blind = self.inputs.blind or not self._decided
        return self._mode is not Mode.OBSERVE and not self._dry_run and not blind

    def _desired(self) -> Desired:
        return Desired(self._mode, self.assignments, self._pods, self._follows_kubelet)

    def _is_enforced(self) -> bool:
        return self._enforced is not None and self._enforced.same_cpus_as(self._desired())

    def _enforce(self, reach: Reach, deadline: Deadline, focus: str | None = None) -> Pass | None:
        """None if the time ran out. The disk is waited for once, however often the pass saves."""
        desired, patience = self._desired(), cache(lambda: deadline.share(_SAVE_SHARE))
        pods = cache(lambda: self._saved.to_save(desired, self._late))
        run = Pass(desired, reach, focus, save=lambda: self._save(pods(), patience()))
        done = self.enforcer.apply(run, deadline)
        if done or focus:
            self._announcer.count(done or run)
        if reach is not Reach.POD:
            if done:
                self._faults = done.faults
                self._look_everywhere |= bool(
                    self._enforced and not desired.assignments.shared <= self._enforced.assignments.shared
                )
                self._enforced = desired
                self._saved.mark_written(desired.assignments)
            self.enforcer.worker.submit(desired)
        self.snapshot = self._take_snapshot()
        return done

    def _conclude(self, run: Pass) -> None:
        self._last_pass = run
        if run.reach is Reach.EVERYTHING:
            self._look_everywhere, self._look_again = self._look_again, False
        if self._look_everywhere:
            self.wake()
        alive = {it.id for live in self._pods.values() for it in live.instances} if self._late else set()
        self._late &= alive
        self._vetoes = {key: veto for key, veto in self._vetoes.items() if not self.snapshot.runs(key)}
        self._sandboxed = {uid: it for uid, it in self._sandboxed.items() if uid in self._pods}
        found = {instance.pod_uid: instance.id for instance in run.uninhabited}
        if self._mode is not Mode.OBSERVE and not found.items() <= self._sandboxed.items():
            self._sandboxed = {**self._sandboxed, **found}
            self._decide_for(found)
            self.wake()
        if self._writes:
            self._save(self._saved.to_save(self._desired(), self._late))
        elif (
            self._mode is Mode.OBSERVE
            and self.inputs.settings.mode is ModeSetting.GUARD
            and not self._dry_run
        ):
            # The kubelet has given up its policy, so host services get their CPUs back.
            self.enforcer.worker.submit(run.desired)
            self.enforcer.release_partitions(release := Release())
            run.report(ConditionId.NOT_PARTITIONED, [f"a partition remains: {it}" for it in release.failures])

    def _save(self, pods: dict[str, SavedPod], patience: Deadline | None = None) -> None:
        options = self._state.kubelet_options
        if self.inputs.kubelet and self.inputs.kubelet.settings.policy is CpuPolicy.STATIC:
            options = sorted(map(str, self.inputs.kubelet.settings.options))
        self._state = SavedState(pods=pods, tree=self.enforcer.saved_tree, kubelet_options=options)
        self._store.save(self._state, patience)

    def _clear_the_way(
        self, live: LivePod, instance: Instance, deadline: Deadline, *, explicit: bool
    ) -> Refusal | None:
        held = self.assignments.held(live.pod.uid, instance.name)
        # On v1 an explicit cpuset that reaches beyond its parents' would fail the start.
        whole_node = held or (explicit and not self._is_enforced())
        run = self._enforce(Reach.GRANT if whole_node else Reach.POD, deadline, live.pod.uid)
        if run is None and held:
            self._faults = [*self._faults, Fault(instance.id, held, _UNFINISHED)]
            self.snapshot = self._take_snapshot()
        return self._veto(live, instance, self._faults)

    def _veto(self, live: LivePod, instance: Instance, faults: Sequence[Fault]) -> Refusal | None:
        """A pinned container must not start on CPUs that are not its own, or that others have not left."""
        held = self.assignments.held(live.pod.uid, instance.name)
        if self._follows_kubelet:
            # A stock node would start it, so it is only put off for as long as the others take to leave.
            faults = [it for it in faults if it.subject == instance.id and it.message is _UNFINISHED]
        for fault in faults if held and not live.pod.critical else ():
            misplaced = fault.subject in (instance.cgroup, instance.id) and fault.intruding
            if misplaced or not held.isdisjoint(fault.intruding):
                problem = f"CPUs {held} cannot be made exclusive: {fault.message}"
                remedy = (
                    "it will be tried again" if fault.message is _UNFINISHED else "run `cpuwarden doctor`"
                )
                return Refusal(Reason.NOT_ENFORCED, problem, remedy, instance.name)
        return None

    def _while_guessed(self, live: LivePod, name: str) -> Refusal | None:
        container = live.pod.container(name)
        wants = (
            container
            and not self._follows_kubelet
            and exclusive_count(self.inputs.pools, live.pod, container)
        )
        if not wants or may_run_shared(live.pod, name):
            return None
        problem = "the API server has yet to list this node's pods, so the request is not known for sure"
        return Refusal(Reason.UNEXPECTED, problem, "it will be tried again", name)

    def _refuse(self, live: LivePod, name: str, refusal: Refusal) -> Refusal:
        self._vetoes = {**self._vetoes, (live.pod.uid, name): refusal}
        self._announcer.refused(live.pod, refusal)
        self.snapshot = self._take_snapshot()
        return refusal

    def _hands_off(self, instance: Instance) -> Placement:
        """A correction is no guess, so it stands even while the kubelet's checkpoint cannot be read."""
        record = self.assignments.record(instance.pod_uid, instance.name)
        corrected = record and record.correction and self._mode is Mode.GUARD and not self._dry_run
        return Placement(record.cpus or None) if record and corrected else Placement()

    def _cpuset(self, instance: Instance, wanted: CpuSet) -> CpuSet:
        """What a container is to run on, when its runtime would give it `wanted`."""
        assignments, uid = self.assignments, instance.pod_uid
        allowed, reserved = assignments.allowed(uid, instance.name), assignments.pools.reserved
        if not wanted or assignments.held(uid, instance.name):
            return allowed
        # CRI-O can put a shared container on few CPUs, as a rule the reserved ones.
        if not self._follows_kubelet:
            return (wanted & allowed or allowed) if wanted == instance.cpus else allowed
        checkpoint = self.inputs.kubelet and self.inputs.kubelet.checkpoint
        return wanted if wanted <= reserved and checkpoint and wanted != checkpoint.shared else allowed

    def _cpuset_at_creation(self, instance: Instance) -> CpuSet | None:
        assignment = self.assignments.pods.get(instance.pod_uid)
        # Beside a pinned sibling the pod's cpuset is wider than the pool, so inheriting it would be wrong.
        inherits = not (instance.cpus or self._follows_kubelet or (assignment and assignment.held))
        return None if inherits else self._cpuset(instance, instance.cpus)

    def _lifts_quota(self, instance: Instance) -> bool:
        """A static kubelet sees to that itself, unless the container was pinned before its time."""
        if self._follows_kubelet:
            tree = self._state.tree
            if tree is None or instance.cgroup not in tree.lifted_quotas:
                return False
        return bool(self.assignments.held(instance.pod_uid, instance.name))

    def _placement(self, instance: Instance, cpus: CpuSet | None, deadline: Deadline) -> Placement:
        assignments, uid, name = self.assignments, instance.pod_uid, instance.name
        follows_pool = cpus and not instance.cpus and not self._follows_kubelet and assignments.shared <= cpus
        if cpus == instance.cpus or (cpus and follows_pool and self.enforcer.cpus.make_leaf(instance, cpus)):
            cpus = None
        record = assignments.record(uid, name)
        if record is None or not record.request.count:
            return Placement(cpus)
        own = cpus_to_tell(assignments, uid, name)
        env = {"CPUWARDEN_CPUS": str(own)} if own else {}
        cpus_file = self.enforcer.files.provide(uid, name, own, deadline.share(_SAVE_SHARE))
        return Placement(cpus, self._lifts_quota(instance), env, cpus_file)

    def _take_snapshot(self) -> Snapshot:
        last = self._last_pass
        others = (*self.inputs.conditions, *self._store.conditions, *self.enforcer.worker.conditions)
        return Snapshot(
            self._desired(),
            self.enforcer.cpus.kind,
            connected=self._connected,
            has_looked=last is not None,
            faults=self._faults,
            changes=last.changes if last else (),
            uninhabited=last.uninhabited if last else (),
            partitioning=last.partitioning if last else Partitioning(),
            reported=(*others, *(last.conditions if last else ())),
            vetoes=self._vetoes,
            late=self._late,
        )
