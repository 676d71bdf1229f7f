"""The agent's link against a real API server, with the shipped RBAC and admission policies."""

import asyncio
import json
import time
from contextlib import suppress

import pytest

from cpuwarden.cluster import events, publisher
from cpuwarden.cluster.client import Api
from cpuwarden.cluster.credentials import find_credentials
from cpuwarden.cluster.informer import Informer
from cpuwarden.cluster.link import STARTUP_TAINT, connect, remove_reports
from cpuwarden.cluster.publisher import TOPOLOGIES
from cpuwarden.cluster.report import REPORTS
from cpuwarden.core.notices import NodeNotice, Notice, NoticeKind
from cpuwarden.formats.pods import PODS
from tests.cluster.api_objects import manifest
from tests.cluster.control_plane import API_PORT, wait_until
from tests.cluster.stand_in import in_background, register
from tests.support.builders import N16, empty_node, guaranteed, place, without

pytestmark = pytest.mark.cluster

EMPTY = empty_node(N16)
RELAY_PORT = 7443
OURS = {"key": STARTUP_TAINT, "effect": "NoSchedule"}
THEIRS = {"key": "example.com/maintenance", "effect": "NoSchedule"}
STATIC_UID = "0123456789abcdef0123456789abcdef"


def ignore(*_):
    pass


@pytest.fixture
def link(cluster):
    register(cluster, "here", EMPTY.pools, taints=[OURS, THEIRS, OURS | {"effect": "NoExecute"}])
    return connect("here", cluster.agent_kubeconfig("here"))


class Relay:
    """A way to the API server that can be cut."""

    def __init__(self):
        self.open = True
        self.turned_away = 0
        self._writers = []

    async def run_beside(self, client):
        server = await asyncio.start_server(self._serve, "127.0.0.1", RELAY_PORT)
        try:
            await client
        finally:
            server.close()

    def cut(self):
        self.open = False
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        if not self.open:
            self.turned_away += 1
            writer.transport.abort()
            return
        self._writers.append(writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", API_PORT)
        self._writers.append(far_writer)
        with suppress(OSError, asyncio.CancelledError):
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()


def test_kubectl_describe_shows_events_of_a_pod_and_of_a_mirror_pod(cluster, link, monkeypatch):
    monkeypatch.setattr(events, "REPEAT_PERIOD_S", 0.1)
    uid = cluster.create_pod(manifest("plain", 2, nodeName="here"))
    mirror = {"kubernetes.io/config.mirror": STATIC_UID}
    cluster.create_pod(manifest("etcd-here", 1, nodeName="here", annotations=mirror))

    def counts():
        selectors = (f"/api/v1/events?fieldSelector=involvedObject.uid={each}" for each in (uid, STATIC_UID))
        return sorted(event["count"] for selector in selectors for event in cluster.items(selector))

    with in_background(link.run(ignore)) as call:
        wait_until(lambda: call(link.pod, uid) and call(link.pod, STATIC_UID), "both pods")
        refusal = Notice(NoticeKind.REFUSED, call(link.pod, uid), "app", "no room")
        call(link.record, refusal)
        call(link.record, Notice(NoticeKind.GRANTED, call(link.pod, STATIC_UID), "app", "granted CPU 3"))
        wait_until(lambda: counts() == [1, 1], "two Events")
        call(link.record, refusal)
        call(link.record, refusal)
        wait_until(lambda: counts() == [1, 3], "the repeats to be folded")

    assert link.pod(STATIC_UID).static
    last_line = cluster.kubectl("describe", "pod", "plain").splitlines()[-1]
    assert all(word in last_line for word in ("Warning", "CPUsRefused", "x3", "cpuwarden", "no room"))
    assert "granted CPU 3" in cluster.kubectl("describe", "pod", "etcd-here")


def test_only_our_taint_is_lifted_and_only_when_ready(cluster, link):
    def taints():
        return cluster.call("GET", "/api/v1/nodes/here")["spec"]["taints"]

    uid = cluster.create_pod(manifest("any", 1, nodeName="here"))
    with in_background(link.run(ignore)) as call:
        wait_until(lambda: call(link.pod, uid), "the link to work")
        assert len(taints()) == 3
        call(link.mark_ready)
        wait_until(lambda: len(taints()) < 3, "the taint to go")
    assert taints() == [THEIRS]


@pytest.mark.parametrize(
    ("path", "patch", "complaint"),
    [
        ("/api/v1/nodes/other", {"spec": {"taints": []}}, "only about the node that it runs on"),
        (f"{REPORTS}/other", {"report": {"version": 2}}, "only about the node that it runs on"),
        ("/api/v1/nodes/here", {"spec": {"taints": []}}, "change nothing else"),
        (
            "/api/v1/nodes/here",
            {"spec": {"taints": [THEIRS]}, "metadata": {"labels": {"a": "b"}}},
            "nothing else",
        ),
        ("/api/v1/namespaces/default/pods/any", {"metadata": {"labels": {"a": "b"}}}, "cannot patch"),
    ],
)
def test_the_agents_account_can_change_nothing_else(cluster, link, path, patch, complaint):
    register(cluster, "other", EMPTY.pools, taints=[OURS])
    cluster.create_report("other", {"version": 1})
    token = cluster.agent_token("here")

    def refusal():
        return cluster.refusal("PATCH", f"{path}?dryRun=All", patch, token)

    # An admission policy comes into force some time after it is made.
    wait_until(lambda: complaint in refusal(), f"the refusal {complaint!r}")


def test_an_outage_loses_nothing_and_is_logged_once(cluster, link, complaints):
    relay, changed = Relay(), []
    link = connect("here", cluster.agent_kubeconfig("here", RELAY_PORT))
    staying, leaving = (cluster.create_pod(manifest(name, 2, nodeName="here")) for name in ("stays", "goes"))
    elsewhere = cluster.create_pod(manifest("elsewhere", 2, nodeName="other"))

    with in_background(relay.run_beside(link.run(changed.append))) as call:
        wait_until(lambda: {staying, leaving} <= set(changed), "both pods")
        call(relay.cut)
        wait_until(lambda: relay.turned_away >= 3, "several tries")
        cluster.call("DELETE", "/api/v1/namespaces/default/pods/goes", {"gracePeriodSeconds": 0})
        arriving = cluster.create_pod(manifest("arrives", 2, nodeName="here"))
        call(link.record, Notice(NoticeKind.MOVED, call(link.pod, staying), "app", "moved meanwhile"))
        call(link.publish, EMPTY, {})
        assert call(link.pod, leaving), "the cache answers while the server is away"

        relay.open = True
        wait_until(lambda: call(link.pod, arriving) and not call(link.pod, leaving), "the cache to catch up")
        wait_until(lambda: cluster.items(REPORTS), "the report")
        wait_until(lambda: cluster.items("/api/v1/events?fieldSelector=reason=CPUsMoved"), "the Event")

    assert changed.count(staying) == 1
    assert link.pod(elsewhere) is None
    assert sum("cannot watch" in record.getMessage() for record in complaints()) == 1


def test_a_watch_that_the_server_calls_expired_is_followed_by_a_new_list(cluster, link, complaints):
    seen, created = set(), []
    credentials = find_credentials(cluster.agent_kubeconfig("here"))

    class Forgetful(Api):
        def watch(self, path, params):
            if created:
                return super().watch(path, params)
            created.append(cluster.create_pod(manifest("missed", 1)))
            return super().watch(path, params | {"resourceVersion": "1"})

    async def follow():
        async with Forgetful(credentials) as api:
            await Informer(api, "pods", PODS, lambda uid, _: seen.add(uid), seen.discard).run()

    with in_background(follow()):
        wait_until(lambda: seen, "the pod")
    assert seen == set(created)
    assert not complaints()


def test_a_report_is_written_on_change_and_for_a_heartbeat_only(cluster, link, monkeypatch):
    def report():
        return next(iter(cluster.items(REPORTS)), None)

    monkeypatch.setattr(publisher, "HEARTBEAT_S", 3600)
    holding = place(EMPTY, guaranteed("db", 2))
    with in_background(link.run(ignore)) as call:
        call(link.publish, EMPTY, {})
        wait_until(report, "the report")
        first = report()
        # A heartbeat counts whole seconds, so a needless write would show after one.
        time.sleep(1.1)
        call(link.publish, without(holding, "db"), {})
        time.sleep(1)
        assert report() == first
        call(link.publish, holding, {})
        wait_until(lambda: report()["report"]["pods"] == {"db": {"cpus": {"app": "1-2"}}}, "the grant")
        call(link.publish, holding, {}, "guard")
        wait_until(lambda: "guard" in cluster.kubectl("get", "nodecpureports").split(), "the mode's column")
        call(link.publisher.withdraw)
        wait_until(lambda: not report(), "the report to go")
    assert [owner["name"] for owner in first["metadata"]["ownerReferences"]] == ["here"]

    monkeypatch.setattr(publisher, "HEARTBEAT_S", 0.5)
    link = connect("here", cluster.agent_kubeconfig("here"))
    link.publish(EMPTY, {})
    with in_background(link.run(ignore)):
        wait_until(report, "the report")
        heartbeat = report()["heartbeat"]
        wait_until(lambda: report()["heartbeat"] > heartbeat, "a heartbeat")


def test_labels_are_followed_and_the_group_and_a_refusal_show_in_kubectl(cluster, link):
    register(cluster, "other", EMPTY.pools)
    seen = []
    link.watch_labels()
    with in_background(link.run(ignore, lambda: seen.append(link.labels.get("pool")))) as call:
        wait_until(lambda: seen, "the labels")
        for node, label in (("other", "pool=slow"), ("here", "pool=fast"), ("here", "pool-")):
            cluster.kubectl("label", "node", node, label)
        wait_until(lambda: seen == [None, "fast", None], "each change")
        call(link.publisher.name_group, "fast")
        call(link.publish, EMPTY, {})
        wait_until(lambda: [it["report"]["group"] for it in cluster.items(REPORTS)] == ["fast"], "the group")
        call(link.record, NodeNotice(NoticeKind.SETTINGS_REFUSED, "two groups"))
        wait_until(lambda: "CPUSettingsRefused" in cluster.kubectl("describe", "node", "here"), "the Event")


def test_a_report_that_names_no_mode_is_listed_as_managed(cluster):
    cluster.create_report("old", {"version": 1})
    assert "manage" in cluster.kubectl("get", "nodecpureports").split()


def test_a_node_resource_topology_is_kept_where_that_kind_is_installed(cluster, link):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    kind = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": "noderesourcetopologies.topology.node.k8s.io",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"},
        },
        "spec": {
            "group": "topology.node.k8s.io",
            "scope": "Cluster",
            "names": {"kind": "NodeResourceTopology", "plural": "noderesourcetopologies"},
            "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
        },
    }

    def available():
        zones = [zone for item in cluster.items(TOPOLOGIES) for zone in item["zones"]]
        return {zone["name"]: zone["resources"][0]["available"] for zone in zones}

    cluster.kubectl("create", "-f", "-", stdin=json.dumps(kind))
    try:
        cluster.wait_until_accepted("GET", TOPOLOGIES)
        with in_background(link.run(ignore)) as call:
            call(link.publish, EMPTY, {})
            wait_until(lambda: available() == {"node-0": "7", "node-1": "8"}, "the export")
            call(link.publish, place(EMPTY, guaranteed("db", 2)), {})
            wait_until(lambda: available() == {"node-0": "5", "node-1": "8"}, "the change")
        assert asyncio.run(remove_reports("here", cluster.agent_kubeconfig("here"))) == [
            "deleted the NodeCPUReport here",
            "deleted the NodeResourceTopology here",
        ]
        assert cluster.items(TOPOLOGIES) == cluster.items(REPORTS) == []
    finally:
        cluster.kubectl("delete", "crd", kind["metadata"]["name"])
