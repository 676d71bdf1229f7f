"""Containers that come and go while the plugin is connected."""

from dataclasses import replace
from pathlib import Path

import pytest

from cpuwarden.core.pods import Amount, Qos, Resources, Role
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.linux.cgroups.limits import read_quota
from cpuwarden.runtimes.cri.proto import nri_pb2
from tests.support import builders
from tests.support.agent_node import agent_node, synchronous, until
from tests.support.fake_nri import PluginError

RUNTIMES = {
    "containerd-1.7-v1": {"version": 1},
    "containerd-1.7-systemd": {"driver": CgroupDriver.SYSTEMD},
    "containerd-2": {"per_event": True, "chunk": 1},
    "cri-o": {"per_event": True, "crio": True, "driver": CgroupDriver.SYSTEMD},
}
every_runtime = pytest.mark.parametrize("flavour", RUNTIMES.values(), ids=RUNTIMES)


def quota(node, cgroup):
    return read_quota(node.kernel.cgroups, cgroup)[0]


@every_runtime
@synchronous
async def test_a_container_is_created_on_cpus_that_the_others_have_left(flavour):
    async with agent_node(**flavour) as node:
        shared = await node.runtime.launch("b", Qos.BURSTABLE, 0.25)
        pod = await node.runtime.run_pod("g", cpu=2)
        pinned = await node.runtime.create(pod, cpu=2)
        assert (pinned.cpus, pinned.quota, pinned.env["CPUWARDEN_CPUS"]) == ("1-2", -1, "1-2")
        (pause,) = node.kernel.cpuset.children(pod.cgroup)
        assert str(node.kernel.effective(shared.cgroup)) == str(node.kernel.effective(pause)) == "0,3-7"
        await node.runtime.start(pinned)
        assert (node.cpus(pinned), quota(node, pod.cgroup)) == ("1-2", None)
        assert (shared.env, shared.mounts) == ({}, [])
        assert [row.state for row in node.status().containers] == ["running", "running"]


@synchronous
async def test_a_refusal_fails_the_creation_with_its_message_and_the_retry_succeeds():
    async with agent_node() as node:
        first = await node.runtime.launch("first", cpu=6)
        pod = await node.runtime.run_pod("second", cpu=4)
        with pytest.raises(PluginError, match=r"^cpuwarden: \w+: .*4"):
            await node.runtime.create(pod, cpu=4)
        assert node.status().containers[1].message
        await node.runtime.stop_pod(first.pod)
        assert node.cpus(await node.runtime.run(pod, cpu=4)) == "1-4"


@synchronous
async def test_a_static_pod_that_cannot_have_its_cpus_runs_shared_as_degraded():
    async with agent_node() as node:
        await node.runtime.launch("first", cpu=6)
        static = await node.runtime.launch(
            "static", cpu=4, annotations={"kubernetes.io/config.source": "file"}
        )
        assert (node.cpus(static), node.status().containers[1].state) == ("0,7", "degraded")


@every_runtime
@synchronous
async def test_cpus_outlast_a_crash_and_the_old_instances_late_events(flavour):
    async with agent_node(**flavour) as node:
        runtime = node.runtime
        old = await runtime.launch("first", cpu=2)
        await runtime.exit(old, 1)
        newcomer = await runtime.launch("second", cpu=2)
        replacement = await runtime.run(old.pod, cpu=2)
        await runtime.send("StopContainer", old.pod, old)
        await runtime.remove(old)
        assert (node.cpus(replacement), node.cpus(newcomer), node.pool) == ("1-2", "3-4", "0,5-7")
        assert node.status().containers[0].state == "running"


@synchronous
async def test_late_events_about_a_replaced_sandbox_free_nothing():
    async with agent_node() as node:
        runtime = node.runtime
        old = await runtime.launch("g", cpu=2)
        await runtime.stop_pod(old.pod)
        new = await runtime.launch("g", cpu=2)
        await runtime.send("StopPodSandbox", old.pod)
        await runtime.remove_pod(old.pod)
        assert (node.cpus(new), node.pool) == ("1-2", "0,3-7")


@synchronous
async def test_one_shot_pods_give_their_cpus_back_while_their_sandboxes_linger():
    async with agent_node() as node:
        running = []
        for number in range(20):
            if len(running) == 7:
                await node.runtime.stop_pod(running.pop(0).pod)
            running.append(await node.runtime.launch(f"job{number}", cpu=1))
        for container in running:
            await node.runtime.stop_pod(container.pod)
        assert (node.pool, node.status().containers) == ("0-7", [])


@synchronous
async def test_the_pool_grows_with_no_update_of_the_plugins_own():
    async with agent_node() as node:
        runtime = node.runtime
        pinned = await runtime.launch("g", cpu=2)
        starting = await runtime.create(await runtime.run_pod("b", Qos.BEST_EFFORT))
        await runtime.stop_pod(pinned.pod)
        assert node.cpus(await runtime.start(starting)) == "0-7"
        assert runtime.plugin.calls_made == ["RegisterPlugin"]


@pytest.mark.parametrize("from_api", [False, True])
@synchronous
async def test_a_finished_init_containers_spare_cpus_go_back(from_api):
    async with agent_node() as node:
        if from_api:
            spec = builders.pod("p", builders.container(4, "setup", Role.INIT), builders.container(2))
            node.api["uid-p"] = replace(spec, uid="uid-p")
        pod = await node.runtime.run_pod("p", cpu=4)
        setup = await node.runtime.run(pod, "setup", 4)
        assert node.cpus(setup) == "1-4"
        await node.runtime.exit(setup)
        app = await node.runtime.run(pod, cpu=2)
        assert (app.cpus, node.pool) == ("1-2", "0,3-7")
        await node.stop_agent()
        await node.start_agent()
        await node.runtime.remove(setup)
        assert (node.cpus(app), node.pool) == ("1-2", "0,3-7")


@synchronous
async def test_a_crashed_sidecar_that_passed_for_an_init_container_is_put_right_when_it_restarts():
    async with agent_node() as node:
        pod = await node.runtime.run_pod("p", cpu=3)
        crashed = await node.runtime.run(pod, "sidecar", 1)
        await node.runtime.exit(await node.runtime.run(pod, "setup", 1))
        await node.runtime.exit(crashed, 1)
        app = await node.runtime.run(pod, cpu=2)
        sidecar = await node.runtime.run(pod, "sidecar", 1)
        assert [container.role for container in node.described(pod).containers] == ["app", "init", "app"]
        held = [builders.cpus(node.cpus(container)) for container in (sidecar, app)]
        assert (len(held[0]), len(held[0] | held[1]), len(builders.cpus(node.pool))) == (1, 3, 5)


@pytest.mark.parametrize("version", [1, 2])
@synchronous
async def test_a_resize_keeps_the_cpus_held_the_quota_lifted_and_the_file_current(version):
    async with agent_node(version) as node:
        pinned = await node.runtime.launch("g", cpu=2)
        (mount,) = pinned.mounts
        file = Path(mount.source, Path(pinned.env["CPUWARDEN_CPUS_FILE"]).relative_to(mount.destination))
        assert "ro" in mount.options
        for cpu, expected in [(4, "1-4"), (2, "1-2"), (8, "1-2")]:
            await node.runtime.resize(pinned, cpu)
            assert (pinned.cpus, node.cpus(pinned), file.read_text().strip()) == (expected,) * 3
            assert (quota(node, pinned.cgroup), quota(node, pinned.pod.cgroup)) == (None, None)
        assert node.status().containers[0].state == "degraded"


@synchronous
async def test_a_lifted_quota_comes_with_no_period_for_an_old_crun_to_divide_it_by():
    async with agent_node() as node:
        container = await node.runtime.launch("g", cpu=2)
        assert (container.quota, container.period) == (-1, 0)
        await node.runtime.resize(container, 3)
        assert (container.quota, container.period) == (-1, 0)
        await node.runtime.resize(container, 1.5)
        assert (container.quota, container.period) == (150_000, 100_000)


@synchronous
async def test_a_resize_to_a_fraction_replaces_the_stored_cpuset_with_the_pool():
    async with agent_node() as node:
        container = await node.runtime.launch("g", cpu=2)
        await node.runtime.launch("other", cpu=2)
        await node.runtime.resize(container, 1.5)
        assert (container.cpus, container.quota) == ("0-2,5-7", 150_000)


@synchronous
async def test_an_update_without_a_request_does_not_unpin_a_guaranteed_container():
    async with agent_node() as node:
        container = await node.runtime.launch("g", cpu=2)
        await node.runtime.resize(container, 0)
        assert node.cpus(container) == "1-2"
        await node.runtime.resize(container, 0.002)
        assert node.cpus(container) == "0-7"


@synchronous
async def test_a_resize_in_the_api_waits_for_the_kubelet():
    async with agent_node() as node:
        container = await node.runtime.launch("g", cpu=2)
        node.api["uid-g"] = replace(builders.guaranteed("g", 4, priority=5), uid="uid-g")
        node.adapter.pod_changed("uid-g")
        await node.rest()
        assert (node.described(container.pod).priority, node.cpus(container)) == (5, "1-2")
        await node.runtime.resize(container, 4)
        assert node.cpus(container) == "1-4"


@synchronous
async def test_an_api_pod_of_another_name_does_not_describe_a_sandbox():
    async with agent_node() as node:
        node.api["uid-g"] = replace(builders.guaranteed("other", 2, choices={"cpus": "shared"}), uid="uid-g")
        assert node.cpus(await node.runtime.launch("g", cpu=2)) == "1-2"


@synchronous
async def test_a_sandbox_that_is_not_the_kubelets_is_left_alone():
    async with agent_node() as node:
        container = await node.runtime.launch("debug", cpu=2, cgroup="/system.slice/debug")
        assert (container.cpus, container.env, node.status().containers) == ("", {}, [])


@synchronous
async def test_the_cpus_file_is_not_mounted_where_the_runtime_would_not_find_it():
    async with agent_node() as node:
        (node.root / node.state_dir.relative_to("/")).unlink()
        pinned = await node.runtime.launch("g", cpu=2)
        assert (pinned.mounts, pinned.env) == ([], {"CPUWARDEN_CPUS": "1-2"})
        assert any("same path as on the host" in caveat for caveat in node.status().notes)


@synchronous
async def test_an_observer_changes_and_refuses_nothing_and_has_another_name():
    async with agent_node(started=False) as node:
        await node.start_agent(observe_only=True)
        containers = [await node.runtime.launch(name, cpu=6) for name in ("fits", "too-much")]
        await node.runtime.resize(containers[0], 5)
        assert [(item.cpus, item.quota, item.env) for item in containers] == [
            ("", 500_000, {}),
            ("", 600_000, {}),
        ]
        assert node.runtime.plugin.name == "cpuwarden-observer"
        assert len(node.status().containers) == 2


def broken(*arguments):
    raise RuntimeError("a bug")


@pytest.mark.parametrize("method", ["update_pod", "place", "confirm"])
@synchronous
async def test_an_internal_error_holds_up_no_shared_or_critical_container_and_is_made_up_for(method, caplog):
    async with agent_node() as node:
        setattr(node.manager, method, broken)
        shared = await node.runtime.launch("shared", cpu=0.5)
        critical = await node.runtime.launch("critical", cpu=2, namespace="kube-system")
        await until(lambda: [node.cpus(critical), node.cpus(shared)] == ["1-2", "0,3-7"])
        logged = [record.getMessage() for record in caplog.records if record.exc_info]
        assert len(logged) == len(set(logged)) > 0
        assert ("internal-error" in node.conditions, node.counters.internal_errors > 0) == (True, True)


@pytest.mark.parametrize("method", ["place", "confirm"])
@synchronous
async def test_an_internal_error_keeps_a_container_that_needs_cpus_from_starting(method):
    async with agent_node() as node:
        setattr(node.manager, method, broken)
        with pytest.raises(PluginError, match="CPUsNotEnforced: an internal error"):
            await node.runtime.launch("g", cpu=2)


@synchronous
async def test_a_pod_under_a_sandboxing_runtime_is_shared_from_its_creation():
    async with agent_node() as node:
        pod = await node.runtime.run_pod("vm", cpu=8, runtime_handler="kata-qemu")
        assert ((await node.runtime.create(pod, cpu=8)).cpus, node.pool) == ("", "0-7")


@synchronous
async def test_an_ephemeral_container_is_shared_though_it_has_its_pods_limit():
    async with agent_node() as node:
        whole = Resources(Amount(3000, 2**30), Amount(3000, 2**30))
        spec = builders.guaranteed("g", 1, choices={"cpus": "exclusive"}, pod_resources=whole)
        node.api["uid-g"] = replace(spec, uid="uid-g")
        app = await node.runtime.launch("g", cpu=1)
        debugger = await node.runtime.run(app.pod, "debugger", cpu=3)
        assert [node.cpus(app), node.cpus(debugger), node.pool] == ["1", "0,2-7", "0,2-7"]


@synchronous
async def test_nothing_is_granted_from_a_guess_while_the_api_servers_list_is_due():
    async with agent_node(started=False) as node:
        adopted = await node.runtime.launch("adopted", cpu=2)
        node.kernel.set_cpus(adopted.cgroup, "5-6")
        pod_level = await node.runtime.launch("pod-level", cpu=3)
        node.api.due = True
        await node.start_agent()
        pod = await node.runtime.run_pod("new", cpu=2)
        with pytest.raises(PluginError, match="has yet to list"):
            await node.runtime.run(pod, cpu=2)
        assert [node.cpus(adopted), node.pool, node.conditions[0]] == ["5-6", "0-4,7", "pods-not-listed"]

        whole = Resources(Amount(3000, 2**30), Amount(3000, 2**30))
        node.api["uid-pod-level"] = replace(
            builders.best_effort("pod-level", pod_resources=whole), uid="uid-pod-level"
        )
        node.api.due = False
        node.adapter.pod_changed("uid-pod-level")
        assert [node.cpus(await node.runtime.run(pod, cpu=2)), node.cpus(pod_level)] == ["1-2", "0,3-4,7"]


@synchronous
async def test_an_unknown_call_is_unimplemented_and_an_unknown_event_is_passed_over():
    async with agent_node() as node:
        with pytest.raises(PluginError, match="method Novel"):
            await node.runtime.plugin.call("Novel", nri_pb2.EventRequest())
        assert await node.runtime.plugin.call("StateChange", nri_pb2.StateChangeEvent(event=40)) == b""
        for method in (
            "StopContainer",
            "RemoveContainer",
            "StopPodSandbox",
            "StartContainer",
            "UpdateContainer",
        ):
            assert await node.runtime.plugin.call(method, nri_pb2.EventRequest()) == b""
