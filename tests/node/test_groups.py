"""The whole agent with `nodeGroups`, beside a server that has one Node."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web

from cpuwarden.app import agent, dry_run
from cpuwarden.app.release import release_node
from cpuwarden.cluster import events, publisher, retry
from cpuwarden.cluster.link import connect
from cpuwarden.core.errors import WardenError
from cpuwarden.node import loop
from tests.cluster.fake_api import FakeApi, write_kubeconfig
from tests.support.agent_host import eventually, make_host
from tests.support.agent_node import synchronous

FAST = {"name": "fast", "nodeSelector": {"pool": "fast"}, "settings": {"allowedCPUs": "0,4-7"}}
GPU = {"name": "gpu", "nodeSelector": {"gpu": "yes"}, "settings": {"allowedCPUs": "0-3"}}


class OneNode(FakeApi):
    def __init__(self, **labels):
        super().__init__()
        self.labels, self.version, self.away = labels, 1, False
        self.events, self.report, self.watched = [], {}, False

    def label(self, **labels):
        self.labels, self.version = labels, self.version + 1

    async def _answer(self, request):
        if self.away:
            return web.Response(status=503)
        if request.path.endswith("/events"):
            self.events.append(await request.json())
        elif "nodecpureports" in request.path:
            self.report = (await request.json())["report"] if request.method == "PATCH" else {}
        is_node = request.path == "/api/v1/nodes"
        self.watched |= is_node
        assert not is_node or request.query["fieldSelector"] == "metadata.name=here"
        while "watch" in request.query and not (
            is_node and self.version > int(request.query["resourceVersion"])
        ):
            await asyncio.sleep(0.01)
        metadata = {"uid": "1", "name": "here", "labels": self.labels, "resourceVersion": str(self.version)}
        node = {"metadata": metadata}
        if "watch" in request.query:
            return web.Response(text=json.dumps({"type": "MODIFIED", "object": node}) + "\n")
        return web.json_response(node | {"items": [node] if is_node else []})


@pytest.fixture
def host(tmp_path, monkeypatch):
    for module, name in ((retry, "_FIRST_DELAY_S"), (events, "_PAUSE_S"), (publisher, "_PAUSE_S")):
        monkeypatch.setattr(module, name, 0.001)
    for module, name in ((retry, "_LONGEST_DELAY_S"), (agent, "_LABELS_DUE_S"), (loop, "_POLL_S")):
        monkeypatch.setattr(module, name, 0.02)
    host = make_host(tmp_path, monkeypatch)
    (tmp_path / "conf.d").mkdir()
    host.options = replace(host.options, config=[tmp_path / "conf.d"])
    set_groups(host, FAST, GPU)
    return host


def set_groups(host, *groups, **common):
    settings = {"kind": "WardenConfiguration", "nodeGroups": groups, **common}
    (host.root / "conf.d/settings.conf").write_text(json.dumps(settings))


@asynccontextmanager
async def running(host, server):
    async with (
        server.listening() as address,
        host.agent(connect("here", write_kubeconfig(host.root, address))) as service,
    ):
        yield service


async def comes_to(service, group, usable, *conditions):
    def reached():
        status = service.status()
        ids = {it.id for it in status.conditions} & {"settings-invalid", "labels-unknown"}
        return status.ready and (status.group, str(status.usable), *ids) == (group, usable, *conditions)

    await eventually(reached)


async def pin_a_pod(host, service):
    await eventually(lambda: host.runtime.plugin and not service.status().conditions)
    await host.runtime.launch("db", cpu=2)
    await eventually(lambda: service.loop.idle)
    assert [str(it.effective) for it in service.status().containers] == ["4-5"]


@synchronous
async def test_a_node_follows_its_labels_and_its_group_and_says_which_it_is_in(host):
    async with running(host, server := OneNode()) as service:
        await comes_to(service, None, "0-7")
        server.label(pool="fast")
        await comes_to(service, "fast", "0,4-7")
        await eventually(lambda: server.report.get("group") == "fast")
        assert "mode manage, group fast," in (await host.status()).stdout
        set_groups(host, FAST | {"name": "quick"})
        await eventually(lambda: server.report.get("group") == "quick")
        set_groups(host, FAST | {"settings": {"allowedCPUs": "0,5-7"}})
        await comes_to(service, "fast", "0,5-7")
        server.label()
        await comes_to(service, None, "0-7")
    assert server.events == []


MISHAPS = {
    "two groups": lambda host, server: server.label(pool="fast", gpu="yes"),
    "a misspelt setting": lambda host, _: set_groups(host, FAST | {"settings": {"alowedCPUs": "1"}}),
    "CPUs that the machine lacks": lambda host, _: set_groups(
        host, FAST | {"settings": {"allowedCPUs": "99"}}
    ),
    "a file that is cut short": lambda host, _: (host.root / "conf.d/settings.conf").write_text('{"kind'),
}


@pytest.mark.parametrize("mishap", MISHAPS)
@synchronous
async def test_a_node_keeps_its_settings_through_a_mishap_and_a_restart_and_reports_it(host, mishap):
    server = OneNode(pool="fast")
    async with running(host, server) as service:
        await comes_to(service, "fast", "0,4-7")
        await pin_a_pod(host, service)
        MISHAPS[mishap](host, server)
        await comes_to(service, "fast", "0,4-7", "settings-invalid")
        await eventually(lambda: any(it["reason"] == "CPUSettingsRefused" for it in server.events))
    (event,) = (it for it in server.events if it["involvedObject"]["kind"] == "Node")
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "here")
    assert "not in force" in event["message"]

    host.kernel.writes.clear()
    async with running(host, server) as service:
        await comes_to(service, "fast", "0,4-7", "settings-invalid")
        assert host.kernel.writes == []
        server.label(gpu="yes")
        set_groups(host, FAST, GPU)
        await comes_to(service, "gpu", "0-3")


@synchronous
async def test_a_restart_while_the_api_server_is_away_changes_nothing(host):
    server = OneNode(pool="fast")
    async with running(host, server) as service:
        await comes_to(service, "fast", "0,4-7")
        await pin_a_pod(host, service)
    server.away = True
    host.kernel.writes.clear()
    async with running(host, server) as service:
        await comes_to(service, "fast", "0,4-7", "labels-unknown")
        assert host.kernel.writes == []
        host.set_kubelet_policy("none", "reservedSystemCPUs: '0,7'\n")
        await eventually(lambda: str(service.status().reserved) == "0,7")
        server.away = False
        await comes_to(service, "fast", "0,4-7")
    assert [it for it in server.events if it["type"] == "Warning"] == []


@pytest.mark.parametrize(
    "saved", [None, "{", '{"version": 2}', '{"version": 1, "config": ["@"], "fields": {"later": true}}']
)
@pytest.mark.parametrize("condition", ["labels-unknown", "settings-invalid"])
@synchronous
async def test_with_no_last_settings_it_does_nothing_until_its_group_is_known(host, saved, condition):
    if saved:
        (host.state_dir / "settings.json").write_text(saved.replace("@", str(host.root / "conf.d")))
    server = OneNode(pool="fast", gpu="yes")
    server.away = condition == "labels-unknown"
    async with running(host, server) as service:
        await eventually(lambda: [it.id for it in service.status().conditions] == [condition])
        await eventually(lambda: server.away or server.events)
        assert (service.status().ready, host.runtime.plugin, host.kernel.writes) == (False, None, [])
        server.label(pool="fast")
        server.away = False
        await comes_to(service, "fast", "0,4-7")


@synchronous
async def test_what_this_release_saves_opens_and_release_forgets_it(host):
    saved = host.state_dir / "settings.json"
    config = [str(host.root / "conf.d")]
    saved.write_text(
        json.dumps({"version": 1, "config": config, "group": "old", "fields": {"allowedCPUs": "0-5"}})
    )
    async with host.agent() as service:
        await comes_to(service, "old", "0-5", "labels-unknown")
        assert "give --kubeconfig" in service.status().conditions[0].message
    (host.state_dir / "state.json").unlink()
    release_node(host.state_dir, host.root)
    assert not saved.exists()


@synchronous
async def test_last_settings_do_not_stand_in_for_another_config_that_is_wrong(host):
    set_groups(host)
    async with host.agent() as service:
        await comes_to(service, None, "0-7")
    with pytest.raises(WardenError, match="a kubelet's settings"):
        agent.Agent(replace(host.options, config=[host.options.kubelet_config]), service, None)


@synchronous
async def test_the_node_is_watched_only_once_there_are_groups(host):
    set_groups(host)
    async with running(host, server := OneNode(pool="fast")) as service:
        await comes_to(service, None, "0-7")
        await eventually(lambda: server.report)
        assert not server.watched
        set_groups(host, FAST)
        await comes_to(service, "fast", "0,4-7")


@synchronous
async def test_an_agent_without_credentials_reads_the_labels_with_the_kubelets(host):
    set_groups(host, FAST, mode="observe")
    async with (server := OneNode(pool="fast")).listening() as address:
        write_kubeconfig(host.root, address)
        flags = "--kubeconfig=/kubeconfig --hostname-override=here --reserved-cpus=0"
        host.options.kubelet_config.write_text(flags)
        async with host.agent() as service:
            await comes_to(service, "fast", "0,4-7")
    assert server.report == {}


@synchronous
async def test_a_dry_run_takes_the_nodes_group_and_never_guesses(host, monkeypatch):
    async def preview():
        link = connect("here", write_kubeconfig(host.root, address))
        return await dry_run.preview(host.options, host.state_dir, link)

    await host.runtime.serve()
    async with (server := OneNode(pool="fast")).listening() as address:
        lines = (await preview()).lines
        assert {"this node is in the group fast", "the shared pool would be 0,4-7"} <= set(lines)
        server.label(pool="fast", gpu="yes")
        with pytest.raises(WardenError, match="match the groups fast and gpu"):
            await preview()
        server.away = True
        monkeypatch.setattr(dry_run, "_API_TIMEOUT_S", 0.05)
        with pytest.raises(WardenError, match="has not told this node's labels"):
            await preview()
    host.runtime.shut()
    assert (server.events, server.report, list(host.state_dir.iterdir())) == ([], {}, [])
