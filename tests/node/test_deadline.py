"""No reply outlasts its deadline, whatever is slow. Time here is a clock that only the fakes move."""

import asyncio
import json
import math
import threading
from contextlib import asynccontextmanager
from functools import partial

import pytest

from cpuwarden.core import decide, request
from cpuwarden.core.pods import Qos, Role
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.formats.state import STATE_FILE
from cpuwarden.linux.cgroups.cpuset import MOST_CGROUPS
from cpuwarden.node import manager, store
from cpuwarden.node.enforce import journal
from cpuwarden.node.enforce.host import HostIsolation
from cpuwarden.runtimes import deadline
from cpuwarden.runtimes.cri.nri.connection import REPLY_SHARE
from tests.support import agent_node as agent_module
from tests.support import builders, fake_nri
from tests.support.agent_node import agent_node, synchronous, until
from tests.support.fake_clock import FakeClock, Thread
from tests.support.fake_host import FakeHostUnits, boot
from tests.support.fake_node import FakeSystemd
from tests.support.fake_nri import PluginError

TIMEOUT_S = 2.0
KERNEL_CALL_S = 0.0002
# A pass looks at the time between its steps, and a step is a few calls.
ONE_STEP_S = 25 * KERNEL_CALL_S
PATIENCE_S = 120


class SlowNode:
    """An agent's node where the kernel, the disk and systemd all take time."""

    def __init__(self, node, patch, disk_s, systemd_s):
        self.node, self.runtime, self.clock = node, node.runtime, FakeClock()
        self.touched, self.on_the_loop, self.passes = set(), set(), []
        clock, pod_resources = self.clock, node.runtime.pod_resources
        clock.unanswered_calls = lambda: len(pod_resources.calls) if pod_resources.hangs else 0
        # Passes between replies take their time from the process's own clock.
        patch.setattr(deadline.CLOCK, "now", clock.now)
        patch.setattr(fake_nri, "DEADLINE_S", PATIENCE_S)
        patch.setattr(
            agent_module,
            "StateStore",
            partial(store.StateStore, writer=Thread("disk"), syncer=Thread("sync")),
        )
        patch.setattr(
            agent_module,
            "CgroupEnforcer",
            partial(agent_module.CgroupEnforcer, executor=Thread("worker"), files_writer=Thread("files")),
        )

        def slow(owner, names, seconds, label):
            for name in names:
                patch.setattr(owner, name, partial(self._call, getattr(owner, name), seconds, label))

        slow(store, ["write_draft", "sync"], disk_s / 2, "state")
        slow(journal, ["write_atomically", "load_versioned"], disk_s, "journal")
        if node.settings.cgroup_driver is CgroupDriver.SYSTEMD:
            node.systemd = FakeSystemd(node)
            slow(node.systemd, ["allowed_cpus", "set_allowed_cpus", "set_cpu_quota"], systemd_s, "slices")
        if node.settings.isolate_host:
            boot(node.root)
            units, undo = FakeHostUnits(node.kernel), journal.UndoJournal(node.state_dir, node.root)
            slow(units, ["allowed_cpus", "set_allowed_cpus"], systemd_s, "units")
            node.host_controllers = [HostIsolation(undo, node.kernel.cgroups, node.names, units, node.root)]
        for tree in set(node.kernel.cgroups.hierarchies.values()):
            for name in ("read", "store", "children", "count_children"):
                patch.setattr(tree, name, partial(self._kernel_call, getattr(tree, name)))

    def _call(self, function, seconds, label, *arguments, **options):
        self.touched.add(label)
        if threading.current_thread() is threading.main_thread():
            self.on_the_loop.add(label)
        self.clock.spend(seconds)
        return function(*arguments, **options)

    def _kernel_call(self, function, *arguments):
        if threading.current_thread() is threading.main_thread():
            self.clock.spend(KERNEL_CALL_S)
        return function(*arguments)

    async def start(self):
        await self.node.start_agent(wait=False, clock=self.clock)
        reconcile = self.node.manager.reconcile

        def timed(**options):
            started = self.clock.now()
            reconcile(**options)
            if not options.get("deadline"):
                self.passes.append(self.clock.now() - started)

        self.node.manager.reconcile = timed
        await until(lambda: self.runtime.plugin, PATIENCE_S)

    def make_children(self, container, count):
        for number in range(count):
            self.node.kernel.create(f"{container.cgroup}/{number}")

    def waits_for(self, name):
        return [seconds for who, seconds in self.clock.waits if who == name]

    @property
    def slowest_reply(self):
        return max(seconds for _, seconds in self.node.replies)

    def assert_on_time(self, timeout_s=TIMEOUT_S):
        """A request may have to wait for a pass, and the runtime counts that too."""
        assert self.slowest_reply <= timeout_s * REPLY_SHARE + ONE_STEP_S
        assert max(self.passes) <= manager.SLICE_S + ONE_STEP_S
        assert self.slowest_reply + max(self.passes) < timeout_s
        assert not self.on_the_loop
        assert self.node.counters.internal_errors == 0


@pytest.fixture
def slow_node(monkeypatch):
    @asynccontextmanager
    async def make(version=2, driver=CgroupDriver.CGROUPFS, *, disk_s=0, systemd_s=0, started=True, **fields):
        async with agent_node(version, driver, settings=builders.settings(**fields), started=False) as node:
            slow = SlowNode(node, monkeypatch, disk_s, systemd_s)
            try:
                if started:
                    await slow.start()
                yield slow
            finally:
                slow.clock.hurry()

    return make


@synchronous
async def test_a_grant_that_thousands_of_cgroups_hold_up_is_refused_in_time_and_finished_later(slow_node):
    async with slow_node(1) as slow:
        node, runtime = slow.node, slow.runtime
        crowded = await runtime.launch("crowded", Qos.BURSTABLE, 0.1)
        slow.make_children(crowded, 4000)
        pod = await runtime.run_pod("g", cpu=2)
        runtime.after_event = None
        with pytest.raises(PluginError, match=r"CPUsNotEnforced.*still being moved.*tried again"):
            await runtime.create(pod, cpu=2)
        bystander = await runtime.launch("bystander", Qos.BURSTABLE, 0.1)

        await node.rest()
        assert {str(node.kernel.effective(f"{crowded.cgroup}/{n}")) for n in range(4000)} == {"0,3-7"}
        pinned = await runtime.run(pod, cpu=2)
        assert [node.cpus(it) for it in (pinned, crowded, bystander)] == ["1-2", "0,3-7", "0,3-7"]
        assert node.conditions == []
        slow.assert_on_time()


@synchronous
async def test_a_critical_container_starts_before_its_cpus_are_cleared_and_that_is_reported(slow_node):
    async with slow_node(1) as slow:
        node, runtime = slow.node, slow.runtime
        crowded = await runtime.launch("crowded", Qos.BURSTABLE, 0.1)
        slow.make_children(crowded, 4000)
        container = await runtime.create(await runtime.run_pod("g", cpu=2, namespace="kube-system"), cpu=2)
        assert "not-enforced" in node.conditions
        await runtime.start(container)
        await node.rest()
        assert (node.cpus(container), node.cpus(crowded), node.conditions) == ("1-2", "0,3-7", [])
        slow.assert_on_time()


@synchronous
async def test_past_the_limit_on_cgroups_a_grant_is_refused_in_time_until_they_are_gone(slow_node):
    async with slow_node(1) as slow:
        node, runtime = slow.node, slow.runtime
        crowded = await runtime.launch("crowded", Qos.BURSTABLE, 0.1)
        slow.make_children(crowded, MOST_CGROUPS + 1)
        pod = await runtime.run_pod("g", cpu=2)
        with pytest.raises(PluginError, match=f"CPUsNotEnforced.*{crowded.cgroup}"):
            await runtime.create(pod, cpu=2)
        assert "not-enforced" in node.conditions
        await runtime.launch("bystander", Qos.BURSTABLE, 0.1)
        await runtime.stop_pod(crowded.pod)
        assert (node.cpus(await runtime.run(pod, cpu=2)), node.conditions) == ("1-2", [])
        slow.assert_on_time()


@pytest.mark.parametrize("timeout_s", [0.5, 2.0, 5.0])
@synchronous
async def test_the_deadline_is_a_share_of_the_runtimes_own_timeout(slow_node, timeout_s):
    async with slow_node(1) as slow:
        slow.make_children(await slow.runtime.launch("crowded", Qos.BURSTABLE, 0.1), 4000)
        slow.runtime.plugin.timeout_nano = int(timeout_s * 1e9)
        slow.runtime.after_event = None
        with pytest.raises(PluginError, match="still being moved"):
            await slow.runtime.launch("g", cpu=2)
        assert slow.slowest_reply >= timeout_s * REPLY_SHARE
        slow.assert_on_time(timeout_s)


@pytest.mark.parametrize("delay_s", [0.1, 0.5, math.inf], ids=["slow", "slower", "stalled"])
@pytest.mark.parametrize(("version", "isolate_host"), [(1, False), (2, False), (2, True)])
@synchronous
async def test_systemd_the_disk_and_the_kubelet_share_one_deadline(slow_node, version, isolate_host, delay_s):
    delays = {"disk_s": delay_s, "systemd_s": delay_s}
    async with slow_node(version, CgroupDriver.SYSTEMD, isolate_host=isolate_host, **delays) as slow:
        node, runtime = slow.node, slow.runtime
        runtime.pod_resources.hangs = True
        shared = await runtime.launch("shared", Qos.BURSTABLE, 0.1)
        first, second = await runtime.launch("first", cpu=2), await runtime.launch("second", cpu=1)
        await runtime.resize(second, 2)
        assert [node.cpus(it) for it in (shared, first, second)] == ["0,5-7", "1-2", "3-4"]
        assert {who for who, _ in slow.clock.waits} >= {"peer", "disk"}

        slow.clock.hurry()
        await until(lambda: not node.manager.enforcer.saved_tree.slices_behind, PATIENCE_S)
        if isolate_host:
            await until(lambda: str(node.kernel.effective("/system.slice")) == "0,5-7", PATIENCE_S)
        assert slow.touched == {"state", "slices", *["journal", "units"] * isolate_host}
        slow.assert_on_time()


@synchronous
async def test_a_synchronisation_is_on_time_though_everything_is_slow(slow_node):
    async with slow_node(1, CgroupDriver.SYSTEMD, disk_s=math.inf, systemd_s=math.inf, started=False) as slow:
        slow.runtime.pod_resources.hangs = True
        pinned = await slow.runtime.launch("g", cpu=2)
        crowded = await slow.runtime.launch("crowded", Qos.BURSTABLE, 0.1)
        slow.make_children(crowded, 4000)
        await slow.start()
        await slow.node.rest()
        assert (slow.node.cpus(pinned), slow.node.cpus(crowded)) == ("1-2", "0,3-7")
        slow.assert_on_time()


@synchronous
async def test_host_services_have_left_before_the_start_when_systemd_is_only_a_little_slow(slow_node):
    async with slow_node(isolate_host=True, systemd_s=0.01, disk_s=0.01) as slow:
        slow.runtime.after_event = None
        await slow.runtime.launch("g", cpu=2)
        assert str(slow.node.kernel.effective("/system.slice")) == "0,3-7"
        slow.assert_on_time()


@pytest.mark.parametrize("culprit", ["peer", "disk", "worker"])
@synchronous
async def test_whatever_hangs_costs_one_wait_and_not_one_for_each_pod(slow_node, culprit):
    delays = {"disk": {"disk_s": math.inf}, "worker": {"systemd_s": math.inf}}.get(culprit, {})
    async with slow_node(2, CgroupDriver.SYSTEMD, **delays) as slow:
        slow.runtime.pod_resources.hangs = culprit == "peer"
        started = [await slow.runtime.launch(f"g{number}", cpu=1) for number in range(4)]
        assert list(map(slow.node.cpus, started)) == ["1", "2", "3", "4"]
        assert [who for who, _ in slow.clock.waits] == [culprit]
        slow.assert_on_time()


@pytest.mark.parametrize("version", [1, 2])
@synchronous
async def test_a_reply_waits_for_a_slow_disk_once_at_most(slow_node, version):
    async with slow_node(version, disk_s=0.05) as slow:
        runtime, call, waits = slow.runtime, slow.runtime.plugin.call, []

        async def counted(method, message):
            slow.clock.waits.clear()
            reply = await call(method, message)
            waits.append(len(slow.waits_for("disk")))
            return reply

        runtime.plugin.call = counted
        await runtime.launch("shared", Qos.BURSTABLE, 0.1)
        pinned = await runtime.launch("g", cpu=2)
        await runtime.resize(pinned, 3)
        assert (slow.node.cpus(pinned), max(waits)) == ("1-3", 1)
        slow.assert_on_time()


@synchronous
async def test_a_start_that_must_also_place_its_container_waits_once_for_a_stalled_disk(slow_node):
    async with slow_node(disk_s=math.inf) as slow:
        runtime = slow.runtime
        runtime.silent = True
        container = await runtime.create(await runtime.run_pod("g", cpu=2), cpu=2)
        runtime.silent = False
        await runtime.start(container)
        assert (slow.node.cpus(container), len(slow.waits_for("disk"))) == ("1-2", 1)
        slow.assert_on_time()


@synchronous
async def test_a_stalled_disk_holds_up_no_container_and_gets_the_latest_state_when_it_answers(slow_node):
    async with slow_node(disk_s=math.inf) as slow:
        node, runtime = slow.node, slow.runtime
        first, second = await runtime.launch("first", cpu=2), await runtime.launch("second", cpu=2)
        await runtime.stop_pod(first.pod)
        assert (node.cpus(second), (node.state_dir / STATE_FILE).exists()) == ("3-4", False)

        slow.clock.hurry()
        await asyncio.to_thread(node.store.flush)
        saved = json.loads((node.state_dir / STATE_FILE).read_text())["pods"]
        assert {uid: it["cpus"] for uid, it in saved.items()} == {"uid-second": {"app": "3-4"}}
        slow.assert_on_time()


@pytest.mark.parametrize("inits", [100, 999])
@synchronous
async def test_a_pod_that_is_costly_to_judge_is_not_judged_again_for_other_pods(
    slow_node, monkeypatch, inits
):
    choices = {"numa-hint": ";" * 250_000, "isolated": "require", "when-full": "shared"}
    members = [builders.container(1, f"i{number}", Role.INIT) for number in range(inits)]
    costly = builders.pod("costly", *members, builders.container(1), choices=choices)
    parsed, fitted, parse_hint, fit = [], [], request.parse_hint, decide.reallocate

    def reallocate(*arguments, **options):
        results, moves = fit(*arguments, **options)
        fitted.extend(it.pod.name for it in results)
        return results, moves

    monkeypatch.setattr(request, "parse_hint", lambda pod: parsed.append(pod.name) or parse_hint(pod))
    monkeypatch.setattr(decide, "reallocate", reallocate)
    async with slow_node() as slow:
        node, runtime = slow.node, slow.runtime
        node.api["costly"] = costly
        sandbox = await runtime.run_pod("costly", cpu=1, uid="costly", annotations=costly.annotations)
        init = await runtime.run(sandbox, "i0", 1)
        assert "costly" in fitted
        fitted.clear()

        await runtime.stop_pod((await runtime.launch("shared", Qos.BURSTABLE, 0.1)).pod)
        pinned = await runtime.launch("g", cpu=2)
        assert (node.cpus(pinned), node.cpus(init), set(fitted)) == ("1-2", "0,3-7", {"g"})
        await runtime.stop_pod(pinned.pod)
        assert (parsed.count("costly"), fitted.count("costly")) == (1, 1)

        await runtime.stop_pod(sandbox)
        assert (len(runtime.connections), node.conditions) == (1, [])
        slow.assert_on_time()
