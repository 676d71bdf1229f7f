import asyncio
import itertools
import json
from dataclasses import replace

import msgspec
import pytest
from aiohttp.test_utils import TestClient, TestServer
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.cli.scheduler import parse_loopback
from cpuwarden.cluster.client import ApiError, UnreachableError
from cpuwarden.cluster.overview import summarize
from cpuwarden.cluster.report import STALE_AFTER_S, ReportObject
from cpuwarden.cluster.scheduler import server
from cpuwarden.cluster.scheduler.extender import SETTLE_AFTER_S, SILENT, UNREADABLE, BindError, Extender
from cpuwarden.cluster.scheduler.fleet import Fleet
from cpuwarden.cluster.scheduler.server import Verbs, make_app
from cpuwarden.core.annotations import NUMA_HINT
from cpuwarden.core.assignments import Assignments
from cpuwarden.core.decide import KubeletReported, decide
from cpuwarden.core.fit import Checker
from cpuwarden.core.guard import GuardedPod, guarded_pools
from cpuwarden.core.settings import NumaPolicy
from cpuwarden.formats.pods import read_pod
from tests.cluster.api_objects import NOW, raw, stored_pod, stored_report
from tests.support.builders import CRITICAL, N16, cpus, empty_node, guaranteed, machine, place, settings

EMPTY = empty_node(N16, reserved="0,8", numa_policy=NumaPolicy.SINGLE_NUMA_NODE)


def holding(*counts):
    assignments = EMPTY
    for index, count in enumerate(counts):
        assignments = place(assignments, guaranteed(f"held-{index}", count))
    return assignments


def pod(name, *cpus, **fields):
    return read_pod(raw(stored_pod(name, *cpus, **fields))).pod


class Scene:
    """An extender, with this object for its API server and its clock."""

    def __init__(self, **nodes):
        self.now, self.failure, self.hints, self.stored = NOW, None, {}, {}
        self.fleet = Fleet(lambda: self.now)
        self.extender = Extender(self, self.fleet)
        for name, assignments in nodes.items():
            self.report(name, assignments)

    def report(self, name, assignments, **fields):
        self.fleet.put_report(name, raw(stored_report(name, assignments, **fields)))

    def see(self, name, cpus, node, hint=None):
        annotations = {NUMA_HINT: hint} if hint else {}
        self.fleet.put_pod(name, raw(stored_pod(name, cpus, nodeName=node, annotations=annotations)))

    def takes(self, cpus, node="a", **fields):
        return not self.extender.filter(pod("probe", cpus, **fields), [node])

    def bind(self, name, cpus, node="a", **fields):
        asyncio.run(self.extender.bind(pod(name, cpus, **fields), node))

    def fail_to_bind(self, name, cpus, failure):
        self.failure = failure
        with pytest.raises(BindError):
            self.bind(name, cpus)
        self.failure = None

    async def send(self, method, path, body):
        await asyncio.sleep(0)
        if self.failure:
            raise self.failure
        self.hints[body["metadata"]["name"]] = body["metadata"]["annotations"].get(NUMA_HINT)

    async def get(self, path):
        if (found := self.stored.get(path.rpartition("/")[2])) is None:
            raise ApiError("not found", 404)
        return json.dumps(found).encode()


def test_nodes_with_enough_cpus_in_the_wrong_places_fail_for_one_reason():
    scene = Scene(a=holding(5, 5), b=holding(4, 6), roomy=holding(5))
    failed = scene.extender.filter(pod("new", 4), ["a", "b", "roomy", "no-agent"])
    assert list(failed) == ["a", "b"]
    assert failed["a"] == failed["b"]
    assert "TopologyAffinityError" in failed["a"]


def test_a_fault_of_the_pod_itself_is_explained_with_its_remedy():
    failed = Scene(a=EMPTY).extender.filter(pod("new", 2, annotations={"cpuwarden/cpus": "mixed"}), ["a"])
    assert "allowMixed" in failed["a"]


@pytest.mark.parametrize(
    ("cpus", "fields"),
    [
        ("1500m", {}),
        (4, {"burstable": True}),
        (4, {"annotations": {"cpuwarden/cpus": "shared"}}),
        (4, {"annotations": {"cpuwarden/when-full": "shared"}}),
        (4, {"priority": CRITICAL}),
    ],
)
def test_pods_that_can_run_shared_pass_a_full_and_silent_node_untouched(cpus, fields):
    scene = Scene(a=holding(7, 7))
    scene.now += STALE_AFTER_S + 1
    assert scene.takes(cpus, **fields)
    scene.bind("new", cpus, **fields)
    assert scene.hints == {"new": None}


def test_two_pods_cannot_take_one_slot():
    scene = Scene(a=holding(7))

    async def race():
        binds = [scene.extender.bind(pod(name, 6), "a") for name in ("first", "second")]
        return await asyncio.gather(*binds, return_exceptions=True)

    won, lost = asyncio.run(race())
    assert won is None
    assert isinstance(lost, BindError)
    assert scene.hints == {"first": "app=9-14"}


def test_with_their_hints_pods_fit_in_every_order_of_starting():
    scene, counts = Scene(a=EMPTY), {"p": 3, "q": 4, "r": 3, "s": 2, "t": 2}
    for name, count in counts.items():
        scene.bind(name, count, annotations={NUMA_HINT: "app=10-12"})

    def all_fit(order, hints):
        assignments = EMPTY
        for name in order:
            assignments = place(
                assignments, pod(name, counts[name], annotations={NUMA_HINT: hints.get(name, "")})
            )
            if not isinstance(assignments, Assignments):
                return False
        return True

    assert all(all_fit(order, scene.hints) for order in itertools.permutations(counts))
    assert not all(all_fit(order, {}) for order in itertools.permutations(counts))


def test_a_new_extender_learns_from_bound_pods_what_no_report_shows_yet():
    scene = Scene()
    scene.see("bypassed", 2, "a")
    scene.see("promised", 6, "a", hint="app=1-6")
    scene.report("a", EMPTY)
    assert scene.takes(5)
    assert not scene.takes(6)


def test_a_pod_counts_once_and_until_both_the_server_and_the_node_let_it_go():
    scene = Scene(a=holding(7))
    scene.bind("db", 4)
    scene.see("db", 4, "a", scene.hints["db"])
    scene.report("a", place(holding(7), guaranteed("db", 4)))
    assert scene.takes(3)
    scene.fleet.drop_pod("db")
    assert not scene.takes(4)
    scene.report("a", holding(7))
    assert scene.takes(7)


@pytest.mark.parametrize("failure", [ApiError("forbidden", 403), UnreachableError("no connection")])
def test_a_binding_that_certainly_failed_reserves_nothing(failure):
    scene = Scene(a=holding(7))
    scene.fail_to_bind("new", 7, failure)
    assert scene.takes(7)


@pytest.mark.parametrize(("node", "released"), [("", True), ("a", False), (None, True)])
def test_a_binding_with_no_answer_keeps_its_cpus_until_its_outcome_is_known(node, released):
    scene = Scene(a=holding(7))
    scene.fail_to_bind("new", 7, ApiError("timed out"))
    if node is not None:
        scene.stored["new"] = stored_pod("new", 7, nodeName=node)
    asyncio.run(scene.extender.settle())
    assert not scene.takes(7)
    scene.now += SETTLE_AFTER_S
    asyncio.run(scene.extender.settle())
    assert scene.takes(7) == released


def test_a_binding_with_no_answer_is_retried_only_to_the_same_cpus():
    scene = Scene(a=holding(7), b=EMPTY)
    scene.fail_to_bind("new", 7, ApiError("timed out"))
    assert list(scene.extender.filter(pod("new", 7), ["a", "b"])) == ["b"]
    with pytest.raises(BindError):
        scene.bind("new", 7, "b")
    scene.fail_to_bind("new", 7, ApiError("already assigned", 409))
    assert not scene.takes(7)
    scene.bind("new", 7)
    assert scene.hints == {"new": "app=9-15"}


def test_a_silent_node_is_avoided_until_it_beats_again_by_whatever_clock():
    scene = Scene(a=EMPTY)
    scene.now += STALE_AFTER_S + 1
    scene.report("a", EMPTY)
    assert scene.extender.filter(pod("new", 2), ["a"]) == {"a": SILENT}
    scene.report("a", EMPTY, at=NOW - 3600)
    assert scene.takes(2)


def test_an_unreadable_report_closes_only_its_own_node(complaints):
    scene, future = Scene(b=EMPTY), stored_report("a", EMPTY)
    for version in (2, 3):
        future["report"]["version"] = version
        scene.fleet.put_report("a", raw(future))
    assert scene.extender.filter(pod("new", 2), ["a", "b"]) == {"a": UNREADABLE}
    assert scene.takes("500m")
    assert len(complaints()) == 1


def test_a_replaced_report_outlives_the_news_that_the_old_one_is_gone():
    scene = Scene(a=EMPTY)
    scene.fleet.put_report("new-uid", raw(stored_report("a", holding(7, 7))))
    scene.fleet.drop_report("a")
    assert not scene.takes(1)
    scene.fleet.drop_report("new-uid")
    assert scene.takes(1)


def test_the_tightest_numa_node_scores_highest_and_a_split_lowest():
    scene = Scene(exact=holding(3), empty=EMPTY, split=holding(5, 5), full=holding(7, 7))
    scores = scene.extender.prioritize(pod("new", 4), ["exact", "empty", "split", "full"])
    assert 10 == scores["exact"] > scores["empty"] > scores["split"] > scores["full"] == 0


def test_preemption_is_vetoed_where_the_victims_free_the_wrong_cpus():
    scene = Scene(a=holding(5, 2, 5), b=holding(5, 2, 5))
    victims = {"a": ["held-1"], "b": ["held-0"], "no-agent": ["any"]}
    assert scene.extender.preempt(pod("new", 4), victims) == ["b", "no-agent"]


def guarding(assignments):
    scene = Scene()
    scene.report("a", assignments, mode="guard")
    return scene


def test_a_guarded_node_is_bound_to_with_no_hint_and_counts_what_is_on_its_way():
    scene = guarding(holding(5))
    scene.bind("first", 4)
    assert scene.hints == {"first": None}
    assert scene.takes(3)
    assert "TopologyAffinityError" in scene.extender.filter(pod("new", 4), ["a"])["a"]


@pytest.mark.parametrize(
    "fields",
    [
        {"annotations": {"cpuwarden/cpus": "shared"}},
        {"annotations": {"cpuwarden/when-full": "shared"}},
        {"annotations": {"cpuwarden/numa": "none"}},
        {"priority": CRITICAL},
    ],
)
def test_a_guarded_nodes_kubelet_makes_no_exceptions(fields):
    assert Scene(a=holding(5, 5)).takes(4, **fields)
    assert not guarding(holding(5, 5)).takes(4, **fields)


def test_a_wrong_annotation_keeps_no_pod_from_a_guarded_node():
    assert guarding(EMPTY).takes(2, annotations={"cpuwarden/smt": "nonsense"})


def test_a_guarded_node_offers_its_isolated_cpus_but_none_that_are_not_usable():
    assert guarding(empty_node(replace(N16, isolated=cpus("4-15")))).takes(15)
    narrowed = guarding(empty_node(N16, root="0-5"))
    assert narrowed.takes(5)
    assert not narrowed.takes(6)


@pytest.mark.parametrize(
    ("root", "grants", "largest"),
    [
        # CPUs 1-3 were replaced, but the kubelet counts them as taken, and has only two on each other node.
        ("0,4-31", ["1-3,17-19", "4-6,20-22", "8-10,24-26", "12-14,28-30"], 2),
        # A replacement lies on the last NUMA node, which to the kubelet is still empty.
        ("0,2-31", ["1-3,17-19", "4-6,20-22", "8-11,24-27"], 8),
        # CPUs 1-3 were granted twice, so fewer are left than the kubelet counts.
        ("0-31", ["1-3,17-19", "4-7,20-23", "8-11,24-27", "1-3"], 5),
    ],
)
def test_a_guarded_node_takes_what_its_kubelet_admits_and_the_agent_can_make_good(root, grants, largest):
    rules = settings(reserved="0,16", numa_policy=NumaPolicy.SINGLE_NUMA_NODE)
    topology = machine(sockets=4, cores=4, threads=2)
    pools = guarded_pools(topology, rules, cpus(root), topology.online)
    pods = [GuardedPod(guaranteed(f"on-{it}", len(cpus(it))), {"app": cpus(it)}) for it in grants]
    node = decide(Assignments(pools), KubeletReported(pools, pods)).assignments
    assert guarding(node).takes(largest)
    assert not guarding(node).takes(largest + 1)
    sent = msgspec.json.decode(raw(stored_report("a", node, mode="guard")), type=ReportObject)
    assert summarize(sent, NOW).largest == largest


def test_a_guarded_node_that_is_silent_or_unreadable_is_a_stock_one():
    scene = guarding(holding(7, 7))
    scene.now += STALE_AFTER_S + 1
    assert scene.takes(4)
    future = stored_report("a", holding(7, 7), at=scene.now, mode="guard")
    future["report"]["version"] = 2
    scene.fleet.put_report("a", raw(future))
    assert scene.takes(4)


def test_an_observed_node_is_like_one_without_an_agent():
    scene = Scene(a=holding(7, 7))
    scene.report("a", holding(7, 7), mode="observe")
    assert scene.takes(4)
    assert scene.extender.prioritize(pod("new", 4), ["a"]) == {}
    scene.bind("new", 4)
    assert (scene.hints, scene.fleet.reservations) == ({"new": None}, {})


@pytest.fixture
def decisions(monkeypatch):
    made = []

    def counted(state, event):
        made.append(event)
        return decide(state, event)

    for module in ("fleet", "extender"):
        monkeypatch.setattr(f"cpuwarden.cluster.scheduler.{module}.decide", counted)
    return made


def test_a_watch_event_places_nothing_and_a_question_only_what_no_report_shows(decisions):
    scene = Scene(a=EMPTY)
    for name in ("held-0", "held-1", "coming"):
        scene.see(name, 2, "a")
    scene.report("a", holding(2, 2))
    assert decisions == []
    assert scene.takes(7) and scene.takes(7)
    assert [event.pod.name for event in decisions] == ["coming"]


def test_a_replica_is_judged_anew_only_on_nodes_that_have_changed(monkeypatch):
    scene, checked = Scene(a=holding(7), b=holding(7)), []

    judge = Checker.__call__

    def counted(checker, state):
        checked.append(checker.pod.requests.millicpu // 1000)
        return judge(checker, state)

    monkeypatch.setattr(Checker, "__call__", counted)
    assert not scene.extender.filter(pod("first", 4), ["a", "b"])
    scene.bind("first", 4)
    assert list(scene.extender.filter(pod("second", 4), ["a", "b"])) == ["a"]
    assert not scene.extender.filter(pod("smaller", 3), ["a", "b"])
    assert checked == [4, 4, 4, 3, 3]


def test_any_number_of_victims_is_one_decision(decisions):
    victims = [f"held-{index}" for index in range(14)]
    assert Scene(a=holding(*[1] * 14)).extender.preempt(pod("new", 7), {"a": [*victims, "shared"]}) == ["a"]
    assert len(decisions) == 1


def post(scene, verb, body, current=True):
    async def call():
        async with TestClient(TestServer(make_app(Verbs(scene.extender, lambda: current)))) as client:
            response = await client.post(f"/{verb}", data=json.dumps(body))
            return response.status, await response.json()

    return asyncio.run(call())


def test_only_shared_pods_are_answered_before_the_cluster_has_been_read(monkeypatch):
    monkeypatch.setattr(server, "_CATCH_UP_S", 0)
    _, answer = post(Scene(), "filter", {"Pod": stored_pod("new", 2), "NodeNames": ["a"]}, current=False)
    assert "has not read the cluster" in answer["Error"]
    _, answer = post(Scene(), "filter", {"Pod": stored_pod("new", "100m"), "NodeNames": ["a"]}, current=False)
    assert answer["NodeNames"] == ["a"]


def test_a_pod_that_takes_too_long_to_judge_gets_only_the_nodes_that_were_tried(monkeypatch):
    monkeypatch.setattr(server, "_LONGEST_QUESTION_S", -1)
    names = [f"node-{index}" for index in range(10)]
    scene = Scene(**dict.fromkeys(names, EMPTY))
    _, answer = post(scene, "filter", {"Pod": stored_pod("new", 2), "NodeNames": names})
    assert len(answer["NodeNames"]) == 1
    assert list(answer["FailedAndUnresolvableNodes"].values()) == [server.TOO_SLOW] * 9
    victims = {name: {"Pods": []} for name in names}
    _, answer = post(scene, "preempt", {"Pod": stored_pod("new", 2), "NodeNameToMetaVictims": victims})
    assert len(answer["NodeNameToMetaVictims"]) == 1
    _, answer = post(scene, "filter", {"Pod": stored_pod("shared", "100m"), "NodeNames": names})
    assert answer["NodeNames"] == names


def test_bind_fetches_a_pod_that_it_has_not_seen_and_checks_its_uid():
    scene = Scene(a=EMPTY)
    scene.stored["new"] = stored_pod("new", 2)
    request = {"PodName": "new", "PodNamespace": "default", "Node": "a"}
    assert "no longer exists" in post(scene, "bind", request | {"PodUID": "older"})[1]["Error"]
    assert post(scene, "bind", request | {"PodUID": "new"}) == (200, {})
    assert scene.hints == {"new": "app=1-2"}


@pytest.mark.parametrize(
    ("verb", "body", "status", "complaint"),
    [
        ("filter", {"Pod": stored_pod("new", 2), "Nodes": {"items": []}}, 200, "nodeCacheCapable"),
        ("filter", {"Pod": stored_pod("new", "lots"), "NodeNames": []}, 200, "pod default/new"),
        ("prioritize", [], 400, "not a request"),
        ("bind", {"PodName": "a/../b", "PodNamespace": "a", "PodUID": "a", "Node": "a"}, 400, "PodName"),
    ],
)
def test_a_bad_request_is_answered_with_its_fault(verb, body, status, complaint):
    answered, answer = post(Scene(), verb, body)
    assert answered == status
    assert complaint in answer["Error"]


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "host:1"])
def test_the_extender_listens_on_nothing_but_loopback(address):
    result = CliRunner().invoke(cpuwarden, ["scheduler", "--listen", address, "--kubeconfig", "absent"])
    assert result.exit_code == 2
    assert "is not a loopback address" in result.output


def test_loopback_has_several_spellings():
    assert parse_loopback("[::1]:80") == ("::1", 80)
    assert parse_loopback("localhost:80") == ("127.0.0.1", 80)
    assert parse_loopback(":80") == ("127.0.0.1", 80)
