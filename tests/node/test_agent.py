"""The whole agent in one process, on a fake kernel and a fake runtime."""

import asyncio
import errno
import json
import socket
from dataclasses import replace

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from cpuwarden.app import dry_run
from cpuwarden.cli.main import cpuwarden
from cpuwarden.core.errors import InputError
from cpuwarden.core.pods import Qos
from cpuwarden.formats.address import parse_address
from tests.support.agent_host import eventually, make_host
from tests.support.agent_node import agent_node


@pytest.fixture
def host(tmp_path, monkeypatch):
    return make_host(tmp_path, monkeypatch)


def with_settings(host, mode):
    path = host.root / "settings.yaml"
    path.write_text(f"apiVersion: cpuwarden/v1\nkind: WardenConfiguration\nmode: {mode}\n")
    host.options = replace(host.options, config=[path])


@pytest.mark.parametrize("state", [b"{", b'{"version": 99}'], ids=["corrupt", "newer"])
def test_a_managed_node_that_loses_its_state_stays_managed_under_guard(host, state):
    async def scenario():
        async with host.agent() as service:
            await eventually(lambda: service.status().ready)
            assert service.status().mode == "manage"

    with_settings(host, "guard")
    (host.state_dir / "state.json").write_bytes(state)
    asyncio.run(scenario())


def test_an_observer_does_not_pass_for_the_plugin_that_a_runtime_requires(host):
    async def scenario():
        async with host.agent() as service:
            await eventually(lambda: host.runtime.plugin)
            assert host.runtime.plugin.name == "cpuwarden-observer"
            with_settings(host, "auto")
            service.loop.reload_settings()
            await eventually(lambda: host.runtime.plugin and host.runtime.plugin.name == "cpuwarden")

    with_settings(host, "observe")
    asyncio.run(scenario())


def test_the_routes_and_the_socket_tell_the_same_story(host):
    async def scenario():
        async with host.agent():
            await eventually(lambda: host.runtime.plugin)
            await host.runtime.launch("g\x1b[31m", cpu=2)
            assert [(await host.get(route))[0] for route in ("/healthz", "/readyz", "/other")] == [
                200,
                200,
                404,
            ]
            assert json.loads((await host.get("/api/v2.0/machine"))[1])["num_cores"] == 8

            status = json.loads((await host.status("-o", "json")).stdout)
            assert status == json.loads((await host.get("/status"))[1])
            assert (status["shared"], status["enforcement"]) == ("0,3-7", "cgroup-v2")
            (row,) = status["containers"]
            assert (row["state"], row["exclusive"], row["cpus"], row["effective"]) == (
                "running",
                True,
                "1-2",
                "1-2",
            )
            assert '"defaultCpuSet":"0,3-7"' in (await host.status("-o", "checkpoint")).stdout
            for view in ("text", "svg"):
                shown = (await host.status("-o", view)).stdout
                assert "default/g" in shown
                assert "\x1b" not in shown
            assert (host.state_dir / "cpuwarden.sock").stat().st_mode & 0o777 == 0o600

            families = text_string_to_metric_families((await host.get("/metrics"))[1])
            values = {sample.name: sample.value for family in families for sample in family.samples}
            assert values["cpuwarden_shared_pool_size_millicores"] == 6000
            assert (
                values["cpuwarden_exclusive_cpu_allocation_count"]
                == values["cpuwarden_allocation_per_numa"]
                == 2
            )
            assert values["cpuwarden_pinning_requests_total"] == values["cpuwarden_runtime_connected"] == 1
            assert values["cpuwarden_reply_duration_seconds_count"] >= 1
            assert not [name for name in values if name.endswith("_created")]

            host.runtime.shut()
            await eventually(lambda: host.runtime.plugin is None)
            async with asyncio.timeout(30):
                while (await host.get("/readyz"))[0] != 503:
                    await asyncio.sleep(0.05)

    asyncio.run(scenario())


def test_passes_that_keep_failing_show_in_the_status_and_the_health(host, monkeypatch):
    async def scenario():
        async with host.agent() as service:
            await eventually(lambda: service.status().ready)
            with monkeypatch.context() as patch:
                patch.setattr(service.loop.manager, "reconcile", lambda **_: 1 / 0)
                while service.loop.healthy:
                    service.loop.look_everywhere()
                    await asyncio.sleep(0.01)
                assert (await host.get("/healthz"))[0] == 503
                assert "ZeroDivisionError" in service.status().notes[0]
            service.loop.look_everywhere()
            await eventually(lambda: service.loop.healthy)
            assert (await host.get("/healthz"))[0] == 200

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_background_task_that_fails_is_reported_and_started_again(host, monkeypatch):
    starts = []

    async def watch(on_change):
        starts.append(on_change)
        if len(starts) == 1:
            raise RuntimeError("a bug")
        await asyncio.Event().wait()

    monkeypatch.setattr("cpuwarden.node.loop.watch_hotplug", watch)
    monkeypatch.setattr("cpuwarden.node.loop._RESTART_S", 0)

    async def scenario():
        async with host.agent() as service:
            await eventually(lambda: len(starts) == 2 and host.runtime.plugin)
            (condition,) = service.status().conditions
            assert (condition.id, "the hotplug watch" in condition.message) == ("internal-error", True)
            assert service.counters.internal_errors == 1

    asyncio.run(scenario())


def test_it_is_not_ready_and_lifts_no_taint_while_no_cgroup_can_be_read():
    def unreadable(cgroup, name):
        raise OSError(errno.EIO, "Input/output error", cgroup)

    async def scenario():
        async with agent_node(started=False) as node:
            await node.start_agent(wait=False)
            node.kernel.cpuset.read = unreadable
            await eventually(lambda: "cgroups-unreadable" in node.conditions)
            assert (node.status().ready, node.listener.ready) == (False, False)
            del node.kernel.cpuset.read
            node.loop.look_everywhere()
            await eventually(lambda: node.status().ready and node.listener.ready)

    asyncio.run(scenario())


def test_it_is_not_ready_while_no_kubelet_is_found(host):
    host.options = replace(host.options, kubelet_config=None)

    async def scenario():
        async with host.agent() as service:
            assert [condition.id for condition in service.status().conditions] == ["no-kubelet"]
            assert [(await host.get(route))[0] for route in ("/healthz", "/readyz")] == [200, 503]

    asyncio.run(scenario())


def test_systemd_hears_that_it_is_ready_and_alive(host, monkeypatch):
    async def scenario():
        async with host.agent():
            pass

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(host.root / "notify"))
        systemd.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", str(host.root / "notify"))
        asyncio.run(scenario())
        assert [systemd.recv(100), systemd.recv(100)] == [b"READY=1", b"WATCHDOG=1"]


def test_a_dry_run_says_what_it_would_do_and_writes_nothing(host):
    async def scenario():
        await host.runtime.serve()
        await host.runtime.launch("g", cpu=2)
        shared = await host.runtime.launch("b", Qos.BEST_EFFORT)
        host.kernel.set_cpus(shared.cgroup, "0,3-7")
        host.kernel.writes.clear()
        found = await dry_run.preview(host.options, host.state_dir, None)
        host.runtime.shut()
        assert found.harms == ["default/g/app would move from CPUs 0-7 to 1-2"]
        assert "the shared pool would be 0,3-7" in found.lines
        assert "the pause process of default/b would leave the exclusive CPUs" in found.lines

    asyncio.run(scenario())
    assert (host.kernel.writes, list(host.state_dir.iterdir())) == ([], [])


def test_status_without_a_manager_says_what_to_do(tmp_path):
    result = CliRunner().invoke(cpuwarden, ["status", "--state-dir", str(tmp_path / "none")])
    assert (result.exit_code, "no cpuwarden is running" in result.stderr) == (2, True)


@pytest.mark.parametrize(("text", "host"), [(":80", "127.0.0.1"), ("80", "127.0.0.1"), ("[::1]:80", "::1")])
def test_an_address_without_a_host_is_the_loopback(text, host):
    assert parse_address(text, "--listen") == (host, 80)


@pytest.mark.parametrize("text", ["", "localhost", "localhost:0", "localhost:65536"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(InputError, match="--listen"):
        parse_address(text, "--listen")
