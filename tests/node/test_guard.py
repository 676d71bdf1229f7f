"""The agent beside a kubelet with the static policy."""

import errno
import json
from dataclasses import replace

import pytest

from cpuwarden.core.cgroups.desired import Fences
from cpuwarden.core.notices import NoticeKind
from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import CgroupDriver, ModeSetting
from cpuwarden.linux.cgroups.limits import read_quota
from cpuwarden.node import loop
from cpuwarden.node.enforce import cpusets
from cpuwarden.node.enforce.host import HostIsolation
from cpuwarden.node.enforce.irqs import IrqIsolation
from cpuwarden.node.enforce.journal import UndoJournal
from tests.support.agent_node import agent_node, synchronous, until
from tests.support.builders import F8, cpus, settings
from tests.support.fake_cgroups import fail
from tests.support.fake_host import FakeInterrupts, FakeIrqbalance, boot
from tests.support.fake_nri import PluginError
from tests.support.guard_campaign import GuardCampaign

NARROW = settings(cgroup_root="/pods")


@pytest.fixture(autouse=True)
def _no_gathering(monkeypatch):
    monkeypatch.setattr(loop, "GATHER_S", 0.001)


def pause_cpus(node, container):
    return str(node.kernel.effective(node.runtime.pause_cgroup(container.pod)))


def told(node, kind):
    return [(it.pod.name, it.message) for it in node.listener.notices if it.kind is kind]


def make_child(node, container, name, own=None):
    node.kernel.create(f"{container.cgroup}/{name}", own)
    return lambda: str(node.kernel.effective(f"{container.cgroup}/{name}"))


async def start_narrowed(node, root="0-1,4-7"):
    node.narrow_root(root)
    await node.start_agent()


@pytest.mark.parametrize("driver", CgroupDriver)
@synchronous
async def test_containers_children_and_pauses_leave_a_grant_before_it_starts_and_come_back(version, driver):
    async with agent_node(version, driver, static=True) as node:
        web = await node.kubelet.launch("web", Qos.BURSTABLE, 0.1)
        follower, chooser = make_child(node, web, "follower"), make_child(node, web, "chooser", "2-3")
        seen = []
        node.runtime.before_first_instruction = lambda db: seen.extend(
            [
                node.cpus(db),
                node.cpus(web),
                pause_cpus(node, web),
                pause_cpus(node, db),
                follower(),
                chooser(),
            ]
        )
        db = await node.kubelet.launch("db", cpu=2)
        assert seen == ["1-2", *["0,3-7"] * 4, "3"]
        assert db.env["CPUWARDEN_CPUS"] == "1-2"
        assert told(node, NoticeKind.GRANTED) == [("db", "granted exclusive CPUs 1-2")]
        await node.kubelet.reconcile()
        await node.kubelet.stop(db)
        assert node.cpus(web) == "0,3-7", "the kubelet has yet to free them"
        await node.kubelet.reconcile()
        assert [node.cpus(web), pause_cpus(node, web), follower(), chooser()] == [*["0-7"] * 3, "2-3"]
        assert (node.kubelet.errors, node.conditions, node.status().mode) == ([], [], "guard")


@synchronous
async def test_neither_side_undoes_the_other(version):
    async with agent_node(version, static=True) as node:
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=2)
        node.kernel.writes.clear()
        await node.kubelet.restart()
        updates = node.kubelet.updates
        await node.settle(everywhere=True)
        await node.kubelet.reconcile()
        assert [write for write in node.kernel.writes if write[1] == "cpuset.cpus"] == []
        assert (node.kubelet.updates, web.cpus, db.cpus) == (updates, "0,3-7", "1-2")
        assert node.counters.drift_repairs == 0
        assert read_quota(node.kernel.cgroups, db.cgroup)[0] is None


@synchronous
async def test_a_shared_container_that_was_created_with_an_older_pool_starts_off_the_grant(version):
    async with agent_node(version, static=True) as node:
        web = await node.kubelet.create(await node.kubelet.run_pod("web", Qos.BEST_EFFORT))
        await node.kubelet.launch("db", cpu=2)
        seen = []
        node.runtime.before_first_instruction = lambda it: seen.append(node.cpus(it))
        await node.runtime.start(web)
        assert seen == ["0,3-7"]


@synchronous
async def test_a_running_node_is_adopted_with_no_container_moved(version):
    async with agent_node(version, static=True, started=False) as node:
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=2)
        emulator = make_child(node, db, "housekeeping", "2")
        await node.kubelet.reconcile()
        node.kernel.writes.clear()
        await node.start_agent()
        pauses = {node.runtime.pause_cgroup(it.pod) for it in (web, db)}
        assert {cgroup for cgroup, name, _ in node.kernel.writes if name == "cpuset.cpus"} == pauses
        assert (node.cpus(db), emulator(), node.conditions, node.listener.ready) == ("1-2", "2", [], True)


@synchronous
async def test_an_init_container_keeps_its_entry_and_hands_its_cpus_on(version):
    async with agent_node(version, static=True) as node:
        web = await node.kubelet.launch("web", Qos.BEST_EFFORT)
        pod = await node.kubelet.run_pod("db", containers={"init": 3, "app": 2}, inits=["init"])
        init = await node.kubelet.run(pod, "init", 3)
        assert node.cpus(init) == "1-3"
        await node.runtime.exit(init)
        app = await node.kubelet.run(pod, "app", 2)
        assert (node.cpus(app), node.cpus(web), node.conditions) == ("1-2", "0,4-7", [])


@synchronous
async def test_drift_is_repaired_and_counted(version):
    async with agent_node(version, static=True) as node:
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=2)
        await node.settle(everywhere=True)
        node.kernel.set_cpus(web.cgroup, "0-7")
        node.kernel.set_cpus(db.cgroup, "5")
        await node.settle(everywhere=True)
        assert (node.cpus(web), node.cpus(db), node.counters.drift_repairs) == ("0,3-7", "1-2", 2)


@pytest.mark.parametrize("driver", CgroupDriver)
@synchronous
async def test_a_pause_process_that_is_put_on_its_own_pods_grant_is_not_taken_for_the_owner(version, driver):
    async with agent_node(version, driver, static=True) as node:
        db = await node.kubelet.launch("db", cpu=2)
        await node.settle(everywhere=True)
        node.kernel.set_cpus(node.runtime.pause_cgroup(db.pod), "1-2")
        await node.settle()
        assert (node.cpus(db), pause_cpus(node, db)) == ("1-2", "0,3-7")


@synchronous
async def test_the_host_and_its_interrupts_keep_off_the_kubelets_grants(version):
    isolating = settings(isolate_host=True, isolate_irqs=True, system_cgroups="/system.slice")
    async with agent_node(version, settings=isolating, static=True, started=False) as node:
        boot(node.root)
        possible = node.root / "sys/devices/system/cpu/possible"
        possible.parent.mkdir(parents=True)
        possible.write_text("0-7")
        node.kernel.create("/system.slice")
        journal, interrupts = UndoJournal(node.state_dir, node.root), FakeInterrupts("0-7", 2)
        node.host_controllers = [
            HostIsolation(journal, node.kernel.cgroups, node.names, None, node.root),
            IrqIsolation(journal, interrupts, FakeIrqbalance()),
        ]
        await node.start_agent()

        def host():
            return [str(node.kernel.effective("/system.slice")), interrupts.cpus(1)]

        seen = []
        node.runtime.before_first_instruction = lambda _: seen.append(host())
        await node.kubelet.stop(await node.kubelet.launch("db", cpu=2))
        assert (node.conditions, seen) == ([], [["0,3-7"] * 2])
        await node.kubelet.reconcile()
        await node.settle()
        await until(lambda: host() == ["0-7"] * 2)


@synchronous
async def test_a_correction_is_told_once_and_lasts_through_updates_and_every_restart(version):
    async with agent_node(version, settings=NARROW, static=True, started=False) as node:
        await start_narrowed(node)
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=2)
        assert (str(node.kubelet.grant(db)), db.env["CPUWARDEN_CPUS"]) == ("1-2", "1,7")
        await node.kubelet.reconcile()
        await node.kubelet.restart()
        ((_, message),) = told(node, NoticeKind.CORRECTED)
        assert "CPU 2 is outside the root" in message
        assert "the pod resources API still shows" in message
        await node.stop_agent()
        await node.start_agent()
        await node.runtime.exit(db, 1)
        db = await node.kubelet.run(db.pod, cpu=2)
        assert (node.cpus(db), node.cpus(web), node.conditions) == ("1,7", "0,4-6", ["grant-corrected"])
        assert (node.kubelet.errors, told(node, NoticeKind.CORRECTED)) == ([], [])


@synchronous
async def test_a_later_grant_that_collides_with_a_correction_moves_and_the_last_is_refused(version):
    async with agent_node(version, settings=NARROW, static=True, started=False) as node:
        await start_narrowed(node, "0,3-6")
        first, second = await node.kubelet.launch("a", cpu=2), await node.kubelet.launch("b", cpu=1)
        third = await node.kubelet.launch("c", cpu=1, cpus="5")
        assert [node.cpus(it) for it in (first, second, third)] == ["5-6", "3", "4"]
        pod = await node.kubelet.run_pod("d", containers={"app": 1}, cpus="7")
        with pytest.raises(PluginError, match="CPU 7 is outside the root cgroup's cpuset"):
            await node.kubelet.run(pod, cpu=1)
        assert "container-waiting" in node.conditions
        await node.kubelet.stop(second)
        await node.kubelet.reconcile()
        assert node.cpus(await node.kubelet.run(pod, cpu=1)) == "3"
        assert "container-waiting" not in node.conditions


@synchronous
async def test_a_pod_that_may_run_shared_is_degraded_and_later_mended(version):
    async with agent_node(version, settings=NARROW, static=True, started=False) as node:
        await start_narrowed(node, "0-2")
        first = await node.kubelet.launch("a", cpu=2)
        second = await node.kubelet.launch("b", cpu=2, annotations={"cpuwarden/when-full": "shared"})
        assert (node.cpus(second), "container-degraded" in node.conditions) == ("0", True)
        assert told(node, NoticeKind.IGNORED) == []
        await node.kubelet.stop(first)
        await node.kubelet.reconcile()
        await node.settle()
        assert (node.cpus(second), node.conditions) == ("1-2", ["grant-corrected"])


@synchronous
async def test_a_cpu_that_goes_offline_is_replaced_and_is_shared_when_it_returns(version):
    async with agent_node(version, static=True) as node:
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=1)
        await node.unplug(F8, "1,3")
        await node.kubelet.restart()
        assert (str(node.kernel.allowed(db.serial)), node.cpus(web)) == ("7", "0,2,4-6")
        await node.unplug(F8, "")
        later = await node.kubelet.launch("later", Qos.BURSTABLE, 0.1)
        assert (node.cpus(db), node.cpus(web), node.cpus(later)) == ("7", "0-6", "0-6")
        assert node.kubelet.errors == []


@pytest.mark.parametrize("grant", ["2-3", "0,3"], ids=["twice", "reserved"])
@synchronous
async def test_a_cpu_that_is_granted_twice_or_is_reserved_is_replaced(version, grant):
    async with agent_node(version, static=True) as node:
        first = await node.kubelet.launch("a", cpu=2)
        second = await node.kubelet.launch("b", cpu=2, cpus=grant)
        await node.kubelet.restart()
        assert (node.cpus(first), node.cpus(second), pause_cpus(node, first)) == ("1-2", "3,7", "0,4-6")


@synchronous
async def test_a_grant_of_isolated_cpus_holds(version):
    async with agent_node(version, topology=replace(F8, isolated=cpus("2-3")), static=True) as node:
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=2)
        assert (node.cpus(db), node.cpus(web), node.conditions) == ("1-2", "0,3-7", [])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:40], "half-written"),
        (lambda text: "", "half-written"),
        (lambda text: json.dumps({**json.loads(text), "lent": {"uid-x": "5"}}), "format that is not known"),
        (lambda text: json.dumps({**json.loads(text), "checksum": 1}), "checksum is wrong"),
    ],
    ids=["cut", "empty", "unknown", "checksum"],
)
@synchronous
async def test_a_checkpoint_that_cannot_be_read_is_a_condition_and_the_node_a_stock_one(
    version, spoil, cause
):
    async with agent_node(version, static=True, started=False) as node:
        node.kubelet.text = lambda text=node.kubelet.text: spoil(text())
        web, db = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("db", cpu=2)
        await node.start_agent()
        later = await node.kubelet.launch("later", cpu=1)
        (condition,) = node.status().conditions
        assert (condition.id, cause in condition.message) == ("checkpoint-unreadable", True)
        assert [node.cpus(it) for it in (web, db, later)] == ["0-7", "1-2", "3"]
        assert [write for write in node.kernel.writes if write[1] == "cpuset.cpus"] == []
        assert not (node.status().ready or node.listener.ready)
        del node.kubelet.text
        node.kubelet.save()
        await node.settle()
        assert (node.cpus(web), node.conditions, node.listener.ready) == ("0,4-7", [], True)


@synchronous
async def test_a_correction_stands_while_the_checkpoint_cannot_be_read(version):
    async with agent_node(version, settings=NARROW, static=True, started=False) as node:
        await start_narrowed(node)
        db = await node.kubelet.launch("db", cpu=2)
        node.kubelet.write("{")
        await node.runtime.update_cpus(db, "1-2")
        assert node.cpus(db) == "1,7"


@synchronous
async def test_a_grant_that_the_kubelet_could_not_save_is_taken_from_its_container(version):
    async with agent_node(version, static=True) as node:
        web = await node.kubelet.launch("web", Qos.BEST_EFFORT)
        node.kubelet.save = lambda: None
        db = await node.kubelet.launch("db", cpu=2)
        assert (node.cpus(db), node.cpus(web)) == ("1-2", "0,3-7")


@pytest.mark.parametrize("kubernetes", ["1.36", "1.37"])
@synchronous
async def test_a_pod_level_grant_is_shared_by_its_containers_and_by_nobody_else(version, kubernetes):
    async with agent_node(version, static=True) as node:
        kubelet = node.kubelet
        kubelet.version = kubernetes
        web = await kubelet.launch("web", Qos.BEST_EFFORT)
        pod = await kubelet.run_pod("db")
        kubelet.entries[pod.uid] = {"app": cpus("1"), "one": cpus("2-3"), "other": cpus("2-3")}
        kubelet.pod_entries[pod.uid], kubelet.shared = cpus("1-4"), cpus("0,5-7")
        kubelet.save()
        members = [await kubelet.run(pod, name, cpu) for name, cpu in (("app", 1), ("one", 0), ("other", 0))]
        assert [node.cpus(it) for it in (*members, web)] == ["1", "2-3", "2-3", "0,5-7"]
        assert node.conditions == []


@synchronous
async def test_observing_writes_nothing_and_names_all_that_guarding_would_put_right(version):
    observing = replace(NARROW, mode=ModeSetting.OBSERVE)
    async with agent_node(version, settings=observing, static=True, started=False) as node:
        await node.start_agent()
        web = await node.kubelet.launch("web", Qos.BEST_EFFORT)
        db = await node.kubelet.launch("db", cpu=2, cpus="0-1")
        await node.settle(everywhere=True)
        status = node.status()
        assert (status.mode, {it.id for it in status.conditions}) == ("observe", {"not-guarded"})
        messages = "\n".join(it.message for it in status.conditions)
        for part in (
            "default/db/app: the kubelet granted CPUs 0-1, but CPU 0 is reserved, so it would run on",
            "CPUs 1,7; the pod resources API",
            "guarding would move default/web/app from CPUs 0-7 to 0,2-6",
            "guarding would move the pause process of default/web",
        ):
            assert part in messages
        assert (node.cpus(web), node.cpus(db), db.env, db.mounts) == ("0-7", "0-1", {}, [])
        assert [write for write in node.kernel.writes if write[1] == "cpuset.cpus"] == []
        assert (list(node.state_dir.iterdir()), node.listener.notices) == ([], [])


@synchronous
async def test_annotations_that_choose_cpus_get_one_event_and_the_pod_runs(version):
    async with agent_node(version, static=True) as node:
        annotations = {"cpuwarden/cpus": "shared", "cpuwarden/smt": "nonsense"}
        db = await node.kubelet.launch("db", cpu=2, annotations=annotations)
        await node.runtime.exit(db, 1)
        db = await node.kubelet.run(db.pod, cpu=2)
        await node.kubelet.restart()
        ((name, message),) = told(node, NoticeKind.IGNORED)
        assert (name, "manage mode" in message, node.cpus(db)) == ("db", True, "1-2")


@synchronous
async def test_without_nri_it_guards_through_cri_and_says_what_it_cannot_do(version):
    async with agent_node(version, static=True, serve=["cri"]) as node:
        web = await node.kubelet.launch("web", Qos.BEST_EFFORT)
        await until(lambda: node.status().ready)
        pod = await node.kubelet.run_pod("db", containers={"app": 2}, cpus="0-1")
        await node.settle()
        assert node.cpus(web) == "0,2-6", "the checkpoint alone tells of the grant"
        db = await node.kubelet.run(pod, cpu=2)
        await node.settle(everywhere=True)
        assert (node.cpus(db), pause_cpus(node, db)) == ("1,7", "0,2-6")
        await node.kubelet.restart()
        await node.settle(everywhere=True)
        assert (node.cpus(db), node.cpus(web)) == ("1,7", "0,2-6")
        assert "cannot be refused, and gets no CPUWARDEN_CPUS" in node.status().conditions[0].message


@pytest.mark.parametrize("driver", CgroupDriver)
@synchronous
async def test_once_the_agent_is_gone_pods_come_and_go_as_on_a_stock_node(version, driver):
    async with agent_node(version, driver, static=True) as node:
        shared = [await node.kubelet.launch(qos.name, qos, 0.5 * (qos is not Qos.BEST_EFFORT)) for qos in Qos]
        db = await node.kubelet.launch("db", cpu=6)
        await node.kubelet.reconcile()
        await node.stop_agent()
        await node.kubelet.stop(db)
        await node.kubelet.reconcile()
        shared.append(await node.kubelet.launch("new", Qos.BURSTABLE, 0.1))
        assert {node.cpus(it) for it in shared} == {"0-7"}
        assert (node.cpus(await node.kubelet.launch("next", cpu=2)), node.kubelet.errors) == ("1-2", [])


@pytest.mark.parametrize("static", [True, False], ids=["guard", "manage"])
@synchronous
async def test_a_partition_that_the_runtime_makes_moves_nothing(static):
    async with agent_node(2, CgroupDriver.SYSTEMD, static=static, crio=True) as node:
        starter = node.kubelet or node.runtime
        web, db = await starter.launch("web", Qos.BEST_EFFORT), await starter.launch("db", cpu=2)
        node.kernel.isolate(db.cgroup, cpus("1-2"))
        node.kernel.writes.clear()
        await node.settle(everywhere=True)
        await node.stop_agent()
        await node.start_agent()
        assert (node.cpus(db), node.cpus(web), node.conditions, node.kernel.writes) == (
            "1-2",
            "0,3-7",
            [],
            [],
        )


@synchronous
async def test_a_sandbox_that_runs_a_pinned_container_is_not_kept_off_its_cpus(version, monkeypatch):
    monkeypatch.setattr("cpuwarden.node.enforce.quotas.EMPTY_FOR_S", 0)
    """gVisor and Kata run the whole pod in the sandbox's cgroup."""
    async with agent_node(version, static=True, started=False) as node:
        web, vm = await node.kubelet.launch("web", Qos.BEST_EFFORT), await node.kubelet.launch("vm", cpu=4)
        node.kernel.start_task(node.runtime.pause_cgroup(vm.pod), vm.serial)
        await node.start_agent()
        await node.kubelet.launch("db", cpu=2)
        assert (str(node.kernel.allowed(vm.serial)), node.cpus(web)) == ("0-4,7", "0,7")


@synchronous
async def test_a_sandbox_that_its_runtime_has_pinned_is_left_as_it_is(version):
    async with agent_node(version, static=True) as node:
        pod = await node.kubelet.run_pod("vm", containers={"app": 2, "other": 1}, runtime_handler="kata")
        sandbox = node.runtime.pause_cgroup(pod)
        assert str(node.kernel.effective(sandbox)) == "0-7"
        node.kernel.set_cpus(sandbox, "1-3")
        await node.settle(everywhere=True)
        assert str(node.kernel.effective(sandbox)) == "1-3"


@synchronous
async def test_a_cgroup_that_cannot_be_moved_keeps_no_container_from_starting(version):
    async with agent_node(version, static=True) as node:
        web = await node.kubelet.launch("web", Qos.BEST_EFFORT)

        def refuse(cgroup, name, value):
            if name == "cpuset.cpus":
                raise fail(errno.EROFS, cgroup)

        node.kernel.before_write = refuse
        db = await node.kubelet.launch("db", cpu=2)
        assert (node.cpus(db), node.cpus(web)) == ("1-2", "0-7")
        assert set(node.conditions) == {"not-enforced", "container-degraded"}


@synchronous
async def test_with_unreadable_cgroups_it_is_not_ready_and_pods_still_start(version):
    async with agent_node(version, static=True, started=False) as node:

        def unreadable(cgroup):
            raise fail(errno.EIO, cgroup)

        node.kernel.cpuset.count_children = unreadable
        await node.start_agent()
        assert node.cpus(await node.kubelet.launch("db", cpu=2)) == "1-2"
        assert "cgroups-unreadable" in node.conditions
        assert not (node.status().ready or node.listener.ready)
        del node.kernel.cpuset.count_children
        await node.settle()
        assert (node.conditions, node.listener.ready) == ([], True)


@pytest.mark.parametrize("seed", range(4))
def test_the_guarantees_hold_through_random_operations_and_faults(seed):
    campaign = GuardCampaign(seed)
    campaign.run(25)
    assert campaign.kernel.writes


def test_a_pause_process_leaves_an_earlier_pool_that_becomes_its_pods_correction():
    """With this seed the last operation gives a container just the CPUs that were shared."""
    campaign = GuardCampaign(2)
    campaign.run(27)
    assert campaign.history[-1] == "reconcile"


def test_the_campaign_notices_a_fence(monkeypatch):
    needs = cpusets.Cpusets._needs
    monkeypatch.setattr(
        cpusets.Cpusets, "_needs", lambda *given: replace(needs(*given), fences=Fences.CLOSED)
    )
    with pytest.raises(AssertionError, match="was narrowed"):
        GuardCampaign(0).run(25)
