"""Small scenes with a real kube-scheduler, and `status --cluster` on their outcome."""

import asyncio
import json
import subprocess
import sys

import pytest

from cpuwarden.cluster.link import connect
from cpuwarden.cluster.report import REPORTS
from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.settings import NumaPolicy
from tests.cluster.api_objects import manifest
from tests.cluster.control_plane import wait_until
from tests.cluster.stand_in import StandIn, in_background, register
from tests.support.builders import N16, empty_node, guaranteed, place

pytestmark = pytest.mark.cluster

NODE = {"topology": N16, "reserved": "0,8", "numa_policy": NumaPolicy.SINGLE_NUMA_NODE}
EMPTY = empty_node(**NODE)


def read(cluster, name):
    return cluster.call("GET", f"/api/v1/namespaces/default/pods/{name}")


def why_pending(cluster, name):
    conditions = read(cluster, name)["status"].get("conditions", [])
    return "".join(each["message"] for each in conditions if each.get("reason") == "Unschedulable")


def status(cluster, *options):
    command = [sys.executable, "-m", "cpuwarden", "status", "--cluster", f"--kubeconfig={cluster.admin}"]
    return subprocess.run([*command, *options], capture_output=True, text=True, check=True).stdout


def run_pod(cluster, node, pod):
    uid = cluster.create_pod(pod)
    wait_until(lambda: uid in node.assignments.pods, f"{pod['metadata']['name']} to start")
    return uid


@pytest.fixture
def scene(cluster):
    """One node with five CPUs taken on each socket."""
    node = StandIn(cluster, "only", **NODE)
    with in_background(node.run()) as call:
        uids = {run_pod(cluster, node, manifest(name, 5, nodeName="only")) for name in ("first", "second")}
        wait_until(lambda: uids in [set(item["report"]["pods"]) for item in cluster.items(REPORTS)], "both")
        yield node, call


@pytest.fixture
def with_extender(cluster, scene):
    with cluster.extender(), cluster.scheduler():
        yield


def test_the_stock_scheduler_alone_sends_a_pod_that_the_node_must_refuse(cluster, scene):
    node, _ = scene
    cluster.create_pod(manifest("misplaced", 4))
    with cluster.scheduler(with_extender=False):
        wait_until(lambda: node.refused, "the node to get the pod")
    assert node.refused["misplaced"].reason == "TopologyAffinityError"


def test_a_pod_waits_with_the_reason_and_starts_when_the_node_reports_room(cluster, scene, with_extender):
    node, call = scene
    first = read(cluster, "first")["metadata"]["uid"]
    waiting = cluster.create_pod(manifest("waits", 4))
    wait_until(lambda: why_pending(cluster, "waits"), "a reason")
    assert "1 cpuwarden: TopologyAffinityError: the free CPUs are not" in why_pending(cluster, "waits")

    (overview,) = json.loads(status(cluster, "-o", "json"))["nodes"]
    assert (overview["node"], overview["free"], overview["largest"]) == ("only", 4, 2)
    assert (
        " ".join(status(cluster).splitlines()[1].split()) == "only ok manage - single-numa-node 4 2 2 2 0 -"
    )

    # The report comes after the pod's deletion, which is the last event that the scheduler sees.
    cluster.call("DELETE", "/api/v1/namespaces/default/pods/first", {"gracePeriodSeconds": 0})
    call(lambda: asyncio.get_running_loop().call_later(3, node.stop_pod, first))
    wait_until(lambda: waiting in node.assignments.pods, "the waiting pod to start")
    assert read(cluster, "waits")["metadata"]["annotations"][NUMA_HINT] == "app=1-4"


def test_a_node_is_read_through_the_real_api_server(cluster, scene):
    def ask(kubeconfig, *arguments):
        command = [sys.executable, "-m", "cpuwarden", f"--kubeconfig={kubeconfig}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout + done.stderr

    wait_until(lambda: "default/second/app" in ask(cluster.admin, "status", "--node=only"), "the map")
    assert "has yet to examine" in ask(cluster.admin, "doctor", "--node=only")
    assert 'nodes "absent" not found' in ask(cluster.admin, "status", "--node=absent")
    assert "[nodecpureports], verbs: [list]" in ask(cluster.agent_kubeconfig("only"), "plan", "--node=only")


def test_preemption_goes_ahead_only_where_it_makes_room(cluster, with_extender):
    priority = {"metadata": {"generateName": "high-"}, "value": 1000}
    high = cluster.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority)["metadata"]["name"]

    def evicted():
        return [
            name for name in ("first", "second") if "deletionTimestamp" in read(cluster, name)["metadata"]
        ]

    # By count, one eviction would make room for eight CPUs. No NUMA node has more than seven.
    too_wide = manifest("too-wide", 8, priorityClassName=high)
    cluster.wait_until_accepted("POST", "/api/v1/namespaces/default/pods", too_wide)
    wait_until(lambda: why_pending(cluster, "too-wide"), "a verdict")
    assert "nominatedNodeName" not in read(cluster, "too-wide")["status"]
    assert evicted() == []

    cluster.create_pod(manifest("urgent", 7, priorityClassName=high))
    wait_until(evicted, "an eviction")
    wait_until(lambda: read(cluster, "urgent")["status"].get("nominatedNodeName") == "only", "a nomination")


def test_a_guarded_node_gets_what_its_kubelet_would_admit_with_no_hint(cluster):
    register(cluster, "guarded", EMPTY.pools)
    link = connect("guarded", cluster.agent_kubeconfig("guarded"))
    link.publish(place(place(EMPTY, guaranteed("first", 5)), guaranteed("second", 5)), {}, "guard")
    with in_background(link.run(lambda uid: None)):
        wait_until(lambda: cluster.items(REPORTS), "the report")
        cluster.create_pod(manifest("wide", 4, annotations={"cpuwarden/when-full": "shared"}))
        cluster.create_pod(manifest("fits", 2))
        with cluster.extender(), cluster.scheduler():
            wait_until(lambda: read(cluster, "fits")["spec"].get("nodeName") == "guarded", "the binding")
            wait_until(lambda: "TopologyAffinityError" in why_pending(cluster, "wide"), "the reason")
    assert "annotations" not in read(cluster, "fits")["metadata"]


def test_a_node_without_an_agent_gets_pods_untouched(cluster):
    register(cluster, "plain", EMPTY.pools)
    cluster.create_pod(manifest("wide", 12))
    with cluster.extender(), cluster.scheduler():
        wait_until(lambda: read(cluster, "wide")["spec"].get("nodeName") == "plain", "the binding")
    assert "annotations" not in read(cluster, "wide")["metadata"]


def test_status_lists_a_linux_node_that_has_no_report(cluster):
    for system in ("linux", "windows"):
        cluster.call(
            "POST", "/api/v1/nodes", {"metadata": {"name": system, "labels": {"kubernetes.io/os": system}}}
        )
    nodes = json.loads(status(cluster, "-o", "json"))["nodes"]
    assert [(it["node"], it["state"]) for it in nodes] == [("linux", "unreported")]
