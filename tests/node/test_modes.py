"""The whole agent: its modes, a kubelet that changes its policy, `release` and `--dry-run`."""

import asyncio
from dataclasses import replace
from unittest import mock

import pytest
from click.testing import CliRunner

from cpuwarden.app import release
from cpuwarden.cli.main import cpuwarden
from cpuwarden.cluster.link import ClusterLink
from cpuwarden.cluster.publisher import Publisher
from cpuwarden.core.pods import Qos
from cpuwarden.core.settings import PolicyOption
from cpuwarden.kubelet.discovery import KubeletFinder, find_kubelet
from cpuwarden.linux.cgroups.limits import read_quota
from tests.support.agent_host import eventually, make_host
from tests.support.agent_node import synchronous
from tests.support.builders import S8, cpus, machine
from tests.support.fake_kubelet import FakeKubelet

CHECKPOINT = "var/lib/kubelet/cpu_manager_state"


@pytest.fixture
def host(tmp_path_factory, monkeypatch, version):
    host = make_host(tmp_path_factory.mktemp("h"), monkeypatch, version)
    monkeypatch.setattr(release, "find_cgroups", lambda: host.kernel.cgroups)
    monkeypatch.setattr(release, "booted_with_systemd", lambda: False)
    monkeypatch.setattr(release, "host_controllers", lambda *_: [])
    monkeypatch.setattr(
        release, "find_kubelet", lambda _, root: find_kubelet(host.options.kubelet_config, root)
    )
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return host


def set_mode(host, mode):
    path = host.root / "warden.yaml"
    path.write_text(f"apiVersion: cpuwarden/v1\nkind: WardenConfiguration\nmode: {mode}\n")
    host.options = replace(host.options, config=(path,))


def static_kubelet(host, more=""):
    host.set_kubelet_policy("static", more)
    return FakeKubelet(host.runtime, host.root / CHECKPOINT, host.topology, cpus("0"))


def drop_static_policy(host):
    host.set_kubelet_policy("none")
    (host.root / CHECKPOINT).write_text('{"policyName":"none","defaultCpuSet":"","checksum":1353318690}')


async def in_mode(host, service, mode):
    def reached():
        # An observer attaches anew under another name, and a request to the old connection would be lost.
        plugin, status = host.runtime.plugin, service.status()
        name = "cpuwarden-observer" if mode == "observe" else "cpuwarden"
        return plugin and (plugin.name, status.mode, status.ready) == (name, mode, True)

    await eventually(reached)


def where(host, *containers):
    return [str(host.kernel.effective(it.cgroup)) for it in containers]


def fences(host):
    above = [*map(host.runtime.names.qos, Qos), *(pod.cgroup for pod in host.runtime.pods.values())]
    return [path for path in above if host.kernel.effective(path) != host.topology.online]


async def dry_run(host):
    options = host.options
    arguments = [f"--kubelet-config={options.kubelet_config}", *(f"--config={it}" for it in options.config)]
    arguments += [f"--nri-socket={options.nri_socket}", f"--cri-socket={options.cri_socket}"]
    arguments += [f"--host-root={host.root}", f"--state-dir={host.state_dir}"]
    await host.runtime.serve()
    host.kernel.writes.clear()
    result = await asyncio.to_thread(CliRunner().invoke, cpuwarden, ["agent", "--dry-run", *arguments])
    host.runtime.shut()
    assert (host.kernel.writes, list(host.state_dir.iterdir())) == ([], [])
    assert "kubepods" not in result.stdout
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("setting", "policy", "mode", "db_cpus", "web_cpus"),
    [
        ("auto", "static", "guard", "1-2", "0,3-7"),
        ("auto", "none", "manage", "1-2", "0,3-7"),
        ("guard", "static", "guard", "1-2", "0,3-7"),
        ("guard", "none", "observe", "0-7", "0-7"),
        ("observe", "static", "observe", "1-2", "0-7"),
        ("observe", "none", "observe", "0-7", "0-7"),
    ],
)
@synchronous
async def test_the_setting_and_the_kubelets_policy_give_the_mode(
    host, setting, policy, mode, db_cpus, web_cpus
):
    set_mode(host, setting)
    starter = static_kubelet(host) if policy == "static" else host.runtime
    async with host.agent() as service:
        await in_mode(host, service, mode)
        web, db = await starter.launch("web", Qos.BEST_EFFORT), await starter.launch("db", cpu=2)
        assert where(host, db, web) == [db_cpus, web_cpus]
        assert bool(fences(host)) == (mode == "manage")
        assert f'cpuwarden_mode{{mode="{mode}"}} 1.0' in (await host.get("/metrics"))[1]


@synchronous
async def test_it_takes_over_from_a_static_kubelet_with_no_restart_and_keeps_its_options(host):
    host.topology = S8
    kubelet = static_kubelet(host, "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}\n")
    async with host.agent() as service:
        await in_mode(host, service, "guard")
        web, db = await kubelet.launch("web", Qos.BEST_EFFORT), await kubelet.launch("db", cpu=2, cpus="3,7")
        drop_static_policy(host)
        await in_mode(host, service, "manage")
        new = await host.runtime.launch("new", cpu=2)
        assert where(host, db, new, web) == ["3,7", "1,5", "0,2,4,6"]
        assert len(host.runtime.connections) == 1
    async with host.agent() as service:
        await in_mode(host, service, "manage")
        assert service.loop.manager.assignments.pools.settings.options == {PolicyOption.FULL_PCPUS_ONLY}


@synchronous
async def test_it_hands_over_to_a_static_kubelet_with_no_restart_no_fence_and_no_quota(host):
    db = await host.runtime.launch("db", cpu=2)
    async with host.agent() as service:
        await in_mode(host, service, "manage")
        web = await host.runtime.launch("web", Qos.BURSTABLE, 0.1)
        assert fences(host)
        kubelet = static_kubelet(host)
        kubelet.admit(db.pod.uid, {"app": 2}, cpus=where(host, db)[0])
        await in_mode(host, service, "guard")
        await kubelet.restart()
        await eventually(lambda: not fences(host))
        assert (where(host, db, web), len(host.runtime.connections)) == (["1-2", "0,3-7"], 1)
    await kubelet.restart()
    assert [read_quota(host.kernel.cgroups, it.cgroup)[0] for it in (db, db.pod)] == [None, None]
    await kubelet.stop(db)
    await kubelet.reconcile()
    assert (where(host, web), kubelet.errors) == (["0-7"], [])


@synchronous
async def test_a_guard_whose_kubelet_drops_the_policy_only_observes(host):
    set_mode(host, "guard")
    kubelet = static_kubelet(host)
    async with host.agent() as service:
        await in_mode(host, service, "guard")
        await kubelet.launch("db", cpu=2)
        drop_static_policy(host)
        await in_mode(host, service, "observe")
        assert (where(host, await host.runtime.launch("new", cpu=2)), fences(host)) == (["0-7"], [])


@synchronous
async def test_a_guard_goes_on_managing_its_node_until_it_is_released(host):
    async with host.agent() as service:
        await in_mode(host, service, "manage")
        db = await host.runtime.launch("db", cpu=2)
    set_mode(host, "guard")
    async with host.agent() as service:
        await in_mode(host, service, "manage")
        assert where(host, db, await host.runtime.launch("new", cpu=1)) == ["1-2", "3"]
    release.release_node(host.state_dir, host.root)
    async with host.agent() as service:
        await in_mode(host, service, "observe")
        assert (where(host, db), fences(host)) == (["0-7"], [])


@synchronous
async def test_a_switch_to_observe_is_the_same_as_a_stop(host):
    set_mode(host, "auto")
    async with host.agent() as service:
        await in_mode(host, service, "manage")
        db = await host.runtime.launch("db", cpu=2)
        set_mode(host, "observe")
        service.loop.reload_settings()
        await in_mode(host, service, "observe")
        host.kernel.writes.clear()
        web = await host.runtime.launch("web", Qos.BEST_EFFORT)
        assert where(host, db, web) == ["1-2", "0,3-7"]
        assert [write for write in host.kernel.writes if write[1] == "cpuset.cpus"] == []


@synchronous
async def test_releasing_a_guarded_node_moves_no_container(host):
    kubelet = static_kubelet(host)
    async with host.agent() as service:
        await in_mode(host, service, "guard")
        web, db = await kubelet.launch("web", Qos.BEST_EFFORT), await kubelet.launch("db", cpu=2)
    lines = release.release_node(host.state_dir, host.root)
    assert "left the containers' cpusets to the kubelet, whose policy is static" in lines
    assert (where(host, db, web), fences(host)) == (["1-2", "0,3-7"], [])
    assert read_quota(host.kernel.cgroups, db.cgroup)[0] is None


@synchronous
async def test_with_no_kubelet_it_is_not_ready_and_leaves_the_taint_until_one_comes(host, monkeypatch):
    cluster = mock.create_autospec(ClusterLink, instance=True, listed=asyncio.Event())
    cluster.publisher = mock.create_autospec(Publisher, instance=True)
    cluster.pod.return_value = None
    static_kubelet(host)
    with monkeypatch.context() as patch:
        patch.setattr(KubeletFinder, "find", lambda _: None)
        async with host.agent(cluster) as service:
            assert await host.get("/readyz") == (503, "not ready: no-kubelet\n")
            cluster.mark_ready.assert_not_called()
            patch.undo()
            await in_mode(host, service, "guard")
            cluster.mark_ready.assert_called()
            assert cluster.publish.call_args.args[-1] == "guard"


@synchronous
async def test_a_dry_run_passes_a_migration_that_moves_nothing(host):
    kubelet = static_kubelet(host)
    await kubelet.launch("db", cpu=2, cpus="5-6")
    await kubelet.launch("web", Qos.BEST_EFFORT)
    status, output = await dry_run(host)
    assert (status, "default/db/app would keep CPUs 5-6" in output) == (0, True), output


@pytest.mark.parametrize("setting", ["auto", "guard"])
@synchronous
async def test_a_dry_run_fails_if_a_running_container_would_move(host, setting):
    set_mode(host, setting)
    await static_kubelet(host).launch("db", cpu=2, cpus="0-1")
    status, output = await dry_run(host)
    assert (status, "default/db/app would move from CPUs 0-1 to" in output) == (1, True), output


ONE_NODE = "topologyManagerPolicy: single-numa-node\n"
SYSTEM_CGROUP = "systemReservedCgroup: /system.slice\nenforceNodeAllocatable: [pods, system-reserved]\n"


@pytest.mark.parametrize(
    ("more", "name", "fields", "loss"),
    [
        (ONE_NODE + "memoryManagerPolicy: Static\n", "db", {}, "would choose memory"),
        (ONE_NODE, "db", {"device_nodes": (0,)}, "devices, such as those of default/db"),
        ("", "virt-launcher-vm", {}, "KubeVirt"),
        (SYSTEM_CGROUP, "db", {}, "would widen the cpuset 0 of /system.slice"),
    ],
    ids=["memory", "devices", "kubevirt", "reserved-cgroup"],
)
@synchronous
async def test_a_dry_run_fails_a_migration_that_loses_something_and_says_to_guard(
    host, more, name, fields, loss
):
    host.topology = machine(sockets=2, cores=4)
    host.kernel.create("/system.slice", "0")
    await static_kubelet(host, more).launch(name, cpu=2, **fields)
    status, output = await dry_run(host)
    assert (status, loss in output, "let the agent guard it" in output) == (1, True, True), output
    set_mode(host, "guard")
    assert (await dry_run(host))[0] == 0


@pytest.mark.parametrize("setting", ["auto", "guard"])
@synchronous
async def test_a_dry_run_does_not_pass_a_node_whose_checkpoint_it_cannot_read(host, setting):
    set_mode(host, setting)
    kubelet = static_kubelet(host)
    await kubelet.launch("db", cpu=2)
    kubelet.write(kubelet.text()[:30])
    status, output = await dry_run(host)
    assert (status, "half-written" in output) == (2, True), output
