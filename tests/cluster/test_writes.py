"""Events, the taint and the report, when the API server misbehaves."""

import asyncio
import json
from contextlib import nullcontext

import pytest

from cpuwarden.cluster import events
from cpuwarden.cluster.events import EventRecorder
from cpuwarden.cluster.link import STARTUP_TAINT, connect, lift_taint, remove_reports
from cpuwarden.cluster.publisher import TOPOLOGIES, Publisher
from cpuwarden.cluster.report import failed_examination
from cpuwarden.cluster.retry import outlive_faults
from cpuwarden.core.notices import Condition, Mode, Notice, NoticeKind
from tests.cluster.fake_api import HANG_UP, FakeApi, throttled, until, write_kubeconfig
from tests.support.builders import N16, empty_node, guaranteed, place

pytestmark = pytest.mark.usefixtures("no_pauses")


def refusal(name):
    return Notice(NoticeKind.REFUSED, guaranteed(name, 2), "app", "no room")


def recorder_with(*names):
    recorder = EventRecorder("here")
    for name in names:
        recorder.record(refusal(name))
    return recorder


def node(*taints, uid="node-uid"):
    return {"metadata": {"uid": uid}, "spec": {"taints": [{"key": key} for key in taints]}}


def test_a_backlog_folds_repeats_and_drops_its_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MAX_SERIES", 2)
    server = FakeApi(201)
    server.drive(tmp_path, recorder_with("dropped", "b", *["c"] * 1000).run, until_calls=2)
    sent = [(call.body["involvedObject"]["name"], call.body["count"]) for call in server.calls]
    assert sent == [("b", 1), ("c", 1000)]
    assert server.calls[0].body["involvedObject"]["fieldPath"] == "spec.containers{app}"


def test_an_event_is_retried_under_one_name_and_a_forbidden_one_blocks_no_other(tmp_path):
    server = FakeApi(HANG_UP, 429, 409, 403)
    server.drive(tmp_path, recorder_with("a", "forbidden", "c").run, until_calls=5)
    assert [call.body["involvedObject"]["name"] for call in server.calls] == ["a", "a", "a", "forbidden", "c"]
    assert len({call.body["metadata"]["name"] for call in server.calls[:3]}) == 1


def test_a_repeat_of_an_event_that_has_expired_creates_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "REPEAT_PERIOD_S", 0.01)
    server, recorder = FakeApi(201, 404), recorder_with("a")

    async def repeat(api):
        running = asyncio.create_task(recorder.run(api))
        await until(lambda: server.calls)
        recorder.record(refusal("a"))
        await running

    server.drive(tmp_path, repeat, until_calls=3)
    assert [(call.method, call.body["count"]) for call in server.calls] == [
        ("POST", 1),
        ("PATCH", 2),
        ("POST", 2),
    ]


def test_the_taint_is_lifted_once_the_node_exists_and_after_losing_a_race(tmp_path):
    server = FakeApi(404, node("other", STARTUP_TAINT), 422, node(STARTUP_TAINT))
    server.drive(tmp_path, lambda api: lift_taint(api, "here"), until_calls=5)
    assert server.calls[-1].body == [
        {"op": "test", "path": "/spec/taints/0/key", "value": STARTUP_TAINT},
        {"op": "remove", "path": "/spec/taints/0"},
    ]


def test_the_taint_is_lifted_again_from_a_node_that_has_registered_again(tmp_path, monkeypatch):
    monkeypatch.setattr("cpuwarden.cluster.publisher.HEARTBEAT_S", 0.01)
    nodes = [node(STARTUP_TAINT, uid="first")]
    beats, lifts = [], []

    class Server:
        async def pages(self, path, params):
            yield await asyncio.Future()

        async def get(self, path, params=None):
            return json.dumps(nodes[-1]).encode()

        async def apply(self, path, body, force):
            beats.append(body["metadata"]["ownerReferences"][0]["uid"])

        async def send(self, method, path, body, patch):
            lifts.append(nodes[-1]["metadata"]["uid"])

    async def scenario():
        link = connect("here", write_kubeconfig(tmp_path, "https://127.0.0.1:1"))
        link.publish(empty_node(), {})
        link.mark_ready()
        running = asyncio.create_task(link.run(print))
        await until(lambda: lifts and beats)
        nodes.append(node(STARTUP_TAINT, uid="second"))
        await until(lambda: len(lifts) > 1 and beats.count("second") > 4)
        running.cancel()

    monkeypatch.setattr("cpuwarden.cluster.link.Api", lambda _: nullcontext(Server()))
    asyncio.run(scenario())
    assert lifts == ["first", "second"]


def test_work_is_started_again_after_a_fault_of_our_own_which_is_logged_once(complaints):
    divisors = [1, 0, 0]

    async def work():
        return 1 / divisors.pop()

    asyncio.run(outlive_faults("divide", work))
    assert (divisors, [record.getMessage() for record in complaints()]) == ([], ["cannot divide"])


def test_a_node_without_the_taint_is_not_written(tmp_path):
    server = FakeApi(node("other"))

    async def scenario():
        async with server.serving(tmp_path) as api:
            await lift_taint(api, "here")

    asyncio.run(scenario())
    assert [call.method for call in server.calls] == ["GET"]


@pytest.mark.parametrize(("status", "warnings"), [(404, 0), (409, 1)])
def test_an_export_that_is_absent_or_someone_elses_is_left_alone(tmp_path, complaints, status, warnings):
    server, publisher = FakeApi(node(), {}, status), Publisher("here")

    async def change(api):
        publisher.publish(empty_node(), {}, Mode.MANAGE)
        running = asyncio.create_task(publisher.run(api))
        await until(lambda: len(server.calls) >= 3)
        publisher.publish(place(empty_node(), guaranteed("db", 2)), {}, Mode.MANAGE)
        await running

    server.drive(tmp_path, change, until_calls=4)
    kinds = [(call.body["kind"], call.query["force"]) for call in server.calls[1:]]
    assert kinds == [("NodeCPUReport", "true"), ("NodeResourceTopology", "false"), ("NodeCPUReport", "true")]
    assert len(complaints()) == warnings


def test_only_another_kind_of_condition_causes_a_write_and_the_rest_rides_along(tmp_path):
    server, publisher = FakeApi(node(), {}, 404, {}), Publisher("here")

    async def change(api):
        running = asyncio.create_task(publisher.run(api))
        publisher.publish_conditions([Condition("nri-off", "first")])
        await asyncio.sleep(0.02)
        publisher.publish(empty_node(), {}, Mode.GUARD)
        await until(lambda: len(server.calls) == 3)
        publisher.publish_conditions([Condition("nri-off", "second")])
        publisher.publish_examination(failed_examination("why", 0))
        # As after a pass that changed nothing that the report shows.
        publisher.publish(empty_node(), {}, Mode.GUARD)
        await asyncio.sleep(0.05)
        publisher.publish_conditions([Condition("nri-off", "third"), Condition("pools-stale", "new")])
        await running

    server.drive(tmp_path, change, until_calls=4)
    first, second = (call.body["report"] for call in server.calls if call.method != "GET")
    assert [it["message"] for it in first["conditions"] + second["conditions"]] == ["first", "third", "new"]
    assert (first["doctor"], second["doctor"]["failure"]) == (None, "why")


def test_an_observer_beats_every_ten_minutes_but_tells_of_new_findings_at_once(tmp_path, monkeypatch):
    server, publisher, waits = FakeApi(node(), {}, 404, {}, {}), Publisher("here"), []
    steps = [
        lambda: publisher.publish_examination(failed_examination("why", 0)),
        lambda: publisher.publish_examination(failed_examination("why", 300)),
        lambda: publisher.publish(empty_node(), {}, Mode.GUARD),
        lambda: publisher.publish(empty_node(N16), {}, Mode.GUARD),
    ]

    async def wait(changed, seconds):
        waits.append((len(server.calls), round(seconds / 60)))
        steps.pop(0)()
        await changed.wait()

    monkeypatch.setattr("cpuwarden.cluster.publisher.wait_for_event", wait)
    publisher.publish(empty_node(), {}, Mode.OBSERVE)
    server.drive(tmp_path, publisher.run, until_calls=6)
    assert waits == [(3, 10), (4, 10), (4, 10), (5, 1)]


def published(folder, *answers, mode=Mode.MANAGE):
    server, publisher = FakeApi(*answers), Publisher("here")
    publisher.publish(empty_node(N16), {}, mode)
    server.drive(folder, publisher.run, until_calls=len(answers) + 1)
    return server.calls


def exported_by(*managers):
    return {"metadata": {"uid": "topology-uid", "managedFields": [{"manager": name} for name in managers]}}


def test_a_throttled_export_is_sent_again_when_the_server_says(tmp_path, delays):
    calls = published(tmp_path, node(), {}, throttled(3))
    assert [call.body["kind"] for call in calls[2:]] == ["NodeResourceTopology"] * 2
    assert delays == [3]


def test_each_exported_zone_offers_memory_and_huge_pages_too(tmp_path):
    allocatable = {"cpu": "15", "memory": "64Gi", "hugepages-1Gi": "4Gi", "pods": "110"}
    export = published(tmp_path, node() | {"status": {"allocatable": allocatable}}, {})[-1].body
    assert [{each["name"]: each["available"] for each in zone["resources"]} for zone in export["zones"]] == [
        {"cpu": cpus, "memory": "64Gi", "hugepages-1Gi": "4Gi"} for cpus in ("7", "8")
    ]


@pytest.mark.parametrize("mode", [Mode.GUARD, Mode.OBSERVE])
def test_a_node_that_is_not_managed_reports_its_mode_and_takes_its_export_back(tmp_path, mode):
    _, report, _, removal = published(tmp_path, node(), {}, exported_by("cpuwarden"), mode=mode)
    assert report.body["report"]["mode"] == mode
    assert (removal.method, removal.path) == ("DELETE", f"{TOPOLOGIES}/here")
    assert removal.body == {"preconditions": {"uid": "topology-uid"}}


@pytest.mark.parametrize(
    ("answers", "lines"),
    [
        (
            [{}, exported_by("cpuwarden"), {}],
            ["deleted the NodeCPUReport here", "deleted the NodeResourceTopology here"],
        ),
        ([404, 404], []),
        ([404, exported_by("nfd")], []),
        ([404, exported_by("cpuwarden", "nfd")], []),
        (
            [403, 404],
            [
                "cannot delete the NodeCPUReport here: status 403; "
                "if the agent left one, run `kubectl delete nodecpureport here`"
            ],
        ),
    ],
)
def test_release_deletes_what_the_agent_published_and_nothing_else(tmp_path, answers, lines):
    server = FakeApi(*answers, 500)

    async def release():
        async with server.listening() as address:
            return await remove_reports("here", write_kubeconfig(tmp_path, address))

    assert asyncio.run(release()) == lines
    assert len(server.calls) == len(answers)
