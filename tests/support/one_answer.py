"""One random life of a node, lived under `plan`, `run`, `agent` and `scheduler` side by side.

They must agree after every step, but for what the manual says of each:

- Capacity is the kubelet's and kube-scheduler's job, so the agent and the extender never see a pod or a
  resize that is over it. `plan` and `run` must refuse those themselves.
- `plan` knows of no resize, and its init containers end at once. It drops out at the first step that needs
  either. Where the others try a waiting pod again, it is given the pod anew.
- The extender replaces a pod's hint, and a pod that comes round it keeps its own. For such a pod only the
  extender's verdict counts.
- Only `plan` and `run` preempt for CPUs, and only `run` can hold back a resize for them, where the agent
  degrades the container. The case ends once that much is checked.
"""

import asyncio
from collections import Counter
from pathlib import Path

from cpuwarden.cluster.scheduler.extender import Extender
from cpuwarden.cluster.scheduler.fleet import Fleet
from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.cpuset import NO_CPUS, CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.plan import Arrival, Departure, make_plan
from cpuwarden.core.pods import Qos
from cpuwarden.formats.pods import read_pod
from cpuwarden.formats.state import STATE_FILE
from cpuwarden.runtimes.cri.nri.messages import MountCheck
from cpuwarden.runtimes.cri.nri.plugin import Plugin
from cpuwarden.runtimes.cri.pod_resources import DeviceLocator
from cpuwarden.runtimes.cri.relist import Relister
from cpuwarden.runtimes.cri.store import PodStore
from tests.cluster.api_objects import NOW, raw, stored_report
from tests.support import builders
from tests.support.agent_node import FakeApi
from tests.support.fake_node import FakeNode, in_time
from tests.support.fake_nri import PluginError
from tests.support.fake_runtime import FakeRuntime
from tests.support.guarantees import assert_guarantees
from tests.support.random_cases import Dice

STEPS = (2, 2, 3, 3, 4, 7)
NODE = "node"


def as_pod(spec):
    return read_pod(raw(spec.document())).pod


def reason_in(message):
    """Of a refusal as the runtime or the scheduler is told it."""
    return message and message.split(": ")[1]


def assert_same(subject, **answers):
    first, *others = answers.values()
    assert all(other == first for other in others), f"no one answer on {subject}: {answers}"


class PlanPath:
    def __init__(self, pools):
        self.pools, self.changes = pools, []

    def add(self, change):
        self.changes.append(change)
        self.plan = make_plan(self.pools, self.changes, {})


class RunPath(FakeNode):
    def __init__(self, *arguments, **fields):
        self.victims = []
        super().__init__(*arguments, **fields)

    def evict_pod(self, uid, cause):
        self.victims.append(f"default/{uid}")
        super().evict_pod(uid, cause)

    def refusal(self, uid):
        """Of a pod or a resize that waits."""
        return next((refusal for pod, refusal in self.manager.snapshot.queued if pod.uid == uid), None)

    def leaves(self):
        return {(it.pod_uid, it.name): it.cgroup for it in self.instances.values() if it.phase != "exited"}


class AgentPath:
    """The real plugin, store and manager. The runtime's requests reach them encoded, but by no socket."""

    def __init__(self, folder, *arguments, **fields):
        self.node = node = FakeNode(folder, *arguments, agent=True, **fields)
        self.api, self.sandboxes, self.containers = FakeApi(), {}, {}
        devices = DeviceLocator(folder / "absent", is_needed=lambda: False)
        self.relister = Relister(PodStore(node.manager, self.api), devices, None, 10, self._fail)
        self.plugin = Plugin(self.relister, MountCheck(Path("/")), observe_only=False)
        self.runtime = FakeRuntime(folder, node.kernel, node.names)

    @staticmethod
    def _fail(during, error):
        raise error

    async def call(self, method, request):
        response = await self.plugin.answer(method, request.SerializeToString(), in_time())
        if response.status.code:
            raise PluginError(response.status.message)
        return response.payload

    def see(self, spec):
        self.api[spec.name] = as_pod(spec)
        self.relister.pod_changed(spec.name)

    async def admit(self, spec):
        """The message with which its first container is refused, if it is."""
        self.see(spec)
        if spec.name not in self.sandboxes:
            qos = Qos.BURSTABLE if spec.effective_request else Qos.BEST_EFFORT
            self.sandboxes[spec.name] = await self.runtime.run_pod(
                spec.name,
                Qos.GUARANTEED if spec.guaranteed else qos,
                spec.effective_request / 1000,
                uid=spec.name,
                annotations=spec.annotations,
            )
        try:
            await self.start(spec, 0)
        except PluginError as error:
            return str(error)
        return None

    async def start(self, spec, place):
        name, _, millicpu = spec.containers[place]
        sandbox = self.sandboxes[spec.name]
        self.containers[spec.name, name] = await self.runtime.run(sandbox, name, millicpu / 1000)

    async def remove(self, uid):
        if sandbox := self.sandboxes.pop(uid, None):
            await self.runtime.stop_pod(sandbox)
            del self.api[uid]

    def leaves(self):
        return {key: it.cgroup for key, it in self.containers.items() if it.state == "running"}


class SchedulerPath:
    """The real extender, with this object for its API server."""

    def __init__(self):
        self.fleet = Fleet(lambda: NOW)
        self.extender = Extender(self, self.fleet)
        self.hint = ""

    def hear(self, listener):
        self.fleet.put_report(NODE, raw(stored_report(NODE, listener.assignments, listener.degraded)))

    def see(self, spec):
        self.fleet.put_pod(spec.name, raw(spec.document(NODE)))

    async def send(self, method, path, binding):
        self.hint = binding["metadata"]["annotations"].get(NUMA_HINT, "")


class Case:
    def __init__(self, folder, seed, seen):
        self.dice = dice = Dice(seed)
        self.seen, self.history = seen, []
        while True:
            self.topology = dice.machine()
            fields = dice.settings(self.topology)
            try:
                pools = builders.pools(self.topology, **fields)
                break
            except InputError:
                continue
        version = dice.choice([1, 2])
        self.history.append((f"cgroup v{version}", self.topology, fields))
        for command in ("run", "agent"):
            (folder / command).mkdir(exist_ok=True)
            (folder / command / STATE_FILE).unlink(missing_ok=True)
        self.plan = PlanPath(pools)
        self.run = RunPath(folder / "run", version, self.topology, **fields)
        self.agent = AgentPath(folder / "agent", version, self.topology, **fields)
        self.scheduler = SchedulerPath()
        self.reserved = builders.cpus(fields["reserved"])
        self.allocatable = 1000 * (len(self.topology.online) - len(self.reserved))
        self.whole_pool = self._pool(self.run)
        self.pods, self.hints, self.stalled = {}, {}, {}
        self.over = False

    async def live(self):
        await self.agent.runtime.attach(self.agent)
        dice = self.dice
        for number in range(dice.choice(STEPS)):
            resizable = [uid for uid, it in self.pods.items() if it.guaranteed and uid not in self.stalled]
            if self.pods and dice.chance(0.15):
                await self.leave(dice.choice(list(self.pods)))
            elif self.stalled and dice.chance(0.3):
                await self.proceed(*self.stalled.popitem())
            elif resizable and dice.chance(0.25):
                await self.resize(self.pods[dice.choice(resizable)])
            else:
                await self.arrive(dice.pod(f"p{number}", self.topology), scheduled=dice.chance(0.5))
            if self.over:
                return
            self.compare()

    def note(self, kind, *details):
        self.seen[kind] += 1
        self.history.append((kind, *details))

    def fits(self, spec):
        others = sum(it.effective_request for uid, it in self.pods.items() if uid != spec.name)
        return others + spec.effective_request <= self.allocatable

    async def arrive(self, sent, *, scheduled):
        spec, uid = sent.hinted("") if scheduled else sent, sent.name
        self.note("scheduled" if scheduled else "came round the scheduler", sent)
        self.run.add(as_pod(spec), start=False)
        admitted = await self.judge(sent, spec, scheduled)
        if not (admitted or self.over) and self.pods and not spec.priority and self.dice.chance(0.3):
            await self.leave(self.dice.choice(list(self.pods)))
            self.note("tried again", uid)
            admitted = await self.judge(sent, spec, scheduled)
        if self.over:
            return
        if not admitted:
            self.run.remove(uid)
            await self.agent.remove(uid)
        elif spec.containers[0][1] == "init" and self.dice.chance(0.2):
            self.note("stalled in an init container", uid)
            self.stalled[uid], self.plan = spec, None
        else:
            await self.proceed(uid, spec)

    async def judge(self, sent, spec, scheduled):
        """Whether the pod, which `run` has been offered, is admitted. If so, its first container runs."""
        uid, refusal = spec.name, self.run.refusal(spec.name)
        verdicts, step = {"run": refusal and refusal.reason}, None
        if self.plan:
            self.plan.add(Arrival(as_pod(spec)))
            step = self.plan.plan.steps[-1]
            verdicts["plan"] = step.refusal and step.refusal.reason
            assert_same("the victims", plan=list(step.preempted), run=self.run.victims)
        if self.run.victims:
            self.note("preempted", self.run.victims)
            assert spec.priority == builders.CRITICAL
            assert_same(uid, **verdicts, expected=None)
            self.over = True
            return True
        if not self.fits(spec):
            self.note("over capacity")
            assert_same(uid, **verdicts)
            assert refusal, f"{uid} is over capacity"
            return False

        self.agent.node.settle()
        self.scheduler.hear(self.agent.node.listener)
        extender, pod = self.scheduler.extender, as_pod(sent)
        verdicts["scheduler"] = reason_in(extender.filter(pod, [NODE]).get(NODE))
        bound = spec
        if scheduled and not verdicts["scheduler"]:
            await extender.bind(pod, NODE)
            bound = spec.hinted(self.scheduler.hint)
        verdicts["agent"] = reason_in(await self.agent.admit(bound))
        assert_same(uid, **verdicts)
        self.note(f"refused: {refusal.reason}" if refusal else "admitted")
        if refusal:
            return False

        grants = {
            "run": self.run.assignments.pods[uid].grants,
            "agent": self.agent.node.assignments.pods[uid].grants,
        }
        grants |= {"plan": step.granted} if step else {}
        if scheduled:
            entries = (entry.split("=") for entry in self.scheduler.hint.split(";") if entry)
            grants["scheduler"] = {name: CpuSet.parse(cpus) for name, cpus in entries}
        assert_same(f"the grants of {uid}", **grants)
        self.pods[uid], self.hints[uid] = spec, bound.annotations.get(NUMA_HINT)
        self.scheduler.see(bound)
        self.start_under_run(spec, 0)
        return True

    def start_under_run(self, spec, place):
        refusal = self.run.start(spec.name, spec.containers[place][0])
        assert refusal is None, f"{spec.name} was admitted in part: {refusal}"

    async def proceed(self, uid, spec):
        """From its first container, which runs, to its last."""
        for place, (name, role, _) in enumerate(spec.containers):
            if place:
                self.start_under_run(spec, place)
                await self.agent.start(spec, place)
            if role == "init":
                self.compare(with_plan=False)
                self.run.exit(uid, name)
                await self.agent.runtime.exit(self.agent.containers[uid, name])

    async def leave(self, uid):
        self.note("left", uid)
        del self.pods[uid]
        self.stalled.pop(uid, None)
        if self.plan:
            self.plan.add(Departure(uid, uid))
        self.run.drop(uid)
        self.run.manager.remove_pod(uid)
        self.run.settle(start=False)
        await self.agent.remove(uid)
        self.scheduler.fleet.drop_pod(uid)

    async def resize(self, spec):
        name, _, before = self.dice.choice([it for it in spec.containers if it[1] != "init"])
        uid, millicpu = spec.name, self.dice.millicpu(self.topology) + self.dice.choice([0, 0, before])
        wanted = spec.resized(name, millicpu)
        self.note("asked for a resize", uid, name, millicpu)
        self.run.resize(as_pod(wanted))
        refusal = self.run.refusal(uid)
        self.agent.see(wanted.hinted(self.hints[uid]))
        if not self.fits(wanted):
            self.note("resize deferred")
            assert refusal, f"the resize of {uid} is over capacity"
            self.compare()
            self.run.resize(as_pod(spec))
            self.agent.see(spec.hinted(self.hints[uid]))
            return
        self.scheduler.see(wanted.hinted(self.hints[uid]))
        if millicpu != before:
            await self.agent.runtime.resize(self.agent.containers[uid, name], millicpu / 1000)
        self.pods[uid], self.plan = wanted, None
        self.note("resize short of CPUs" if refusal else "resized")
        if refusal:
            shortfall = self.agent.node.assignments.record(uid, name).shortfall
            assert_same(f"the resize of {uid}", run=refusal.reason, agent=shortfall and shortfall.reason)
            self.agent.node.settle()
            self.assert_no_pod_hurts_another(self.agent.node, self.agent.leaves())
            self.over = True

    def compare(self, *, with_plan=True):
        """Where each container may run, by the kernel's word."""
        answers = {}
        for command, node, path in (("run", self.run, self.run), ("agent", self.agent.node, self.agent)):
            node.settle(start=False)
            leaves = path.leaves()
            answers[command] = {key: node.kernel.effective(cgroup) for key, cgroup in leaves.items()}
            answers[command]["pool"] = self._pool(node)
            self.assert_no_pod_hurts_another(node, leaves)
        assert_guarantees(self.agent.node.assignments)
        if self.plan and with_plan:
            planned = self.plan.plan.assignments
            answers["plan"] = {key: planned.allowed(*key) for key in leaves} | {"pool": planned.shared}
        self.seen["compared with a degraded pod"] += bool(self.run.assignments.degraded)
        assert_same("the CPUs", **answers)

    def _pool(self, node):
        return node.kernel.effective(node.names.qos(Qos.BEST_EFFORT))

    def assert_no_pod_hurts_another(self, node, leaves):
        """From the kernel and the generated pods alone."""
        kernel, pool, taken = node.kernel, self._pool(node), NO_CPUS
        assert pool
        for uid, spec in self.pods.items():
            own = {name: path for (owner, name), path in leaves.items() if owner == uid}
            held = kernel.unpartitioned(next(iter(own.values())).rpartition("/")[0]) - pool
            assert 1000 * len(held) <= spec.effective_request, f"{uid} holds {held}, more than it requests"
            assert held.isdisjoint(taken | self.reserved), f"{uid} holds {held}, which are not its own"
            taken, in_use = taken | held, NO_CPUS
            for name, _, millicpu in (it for it in spec.containers if it[0] in own):
                cpus = kernel.effective(own[name])
                assert in_use.isdisjoint(cpus), f"{uid}/{name} is on its sibling's CPUs"
                in_use |= cpus - pool
                # A mixed container has no quota, which is why the node must allow it.
                mixed = node.settings.allow_mixed and "mixed" in spec.annotations.values() and cpus - pool
                limited = node.quota(own[name]) or 1000 * len(cpus) <= millicpu or mixed
                assert limited or not spec.guaranteed, f"{uid}/{name} escapes its limit on {cpus}"
        assert self.whole_pool <= pool | taken, "CPUs have left the pool for no pod"


def run_cases(folder, seeds, on_failure=None):
    """How often each kind of step came up. A failure is raised with its history, or else passed on."""
    seen = Counter()

    async def run_all():
        for seed in seeds:
            case = Case(folder, seed, seen)
            try:
                await case.live()
            except Exception as error:
                error.add_note("\n".join(map(str, [f"seed {seed}", *case.history])))
                if on_failure is None:
                    raise
                on_failure(seed, error)

    asyncio.run(run_all())
    return seen
