import asyncio

import pytest

from cpuwarden.cluster.informer import Informer
from cpuwarden.cluster.link import connect
from cpuwarden.cluster.report import READ_REMEDIES, REPORTS
from cpuwarden.formats.pods import read_pod
from tests.cluster.api_objects import raw, stored_pod
from tests.cluster.fake_api import HANG_UP, FakeApi, throttled, write_kubeconfig

pytestmark = pytest.mark.usefixtures("no_pauses")

EXPIRED = ({"type": "ERROR", "object": {"code": 410, "message": "too old"}},)


def listing(*pods, version="5", more=""):
    return {"metadata": {"resourceVersion": version, "continue": more}, "items": list(pods)}


def follow(folder, *answers, listener=None):
    server, changed = FakeApi(*answers), []

    async def run():
        async with server.listening() as address:
            link = connect("here", write_kubeconfig(folder, address))
            await server.run_until(link.run(listener or changed.append), len(answers) + 1)
            return link

    return server, asyncio.run(run()), changed


def watches(server):
    return ["watch" in call.query for call in server.calls]


@pytest.mark.parametrize(
    ("answers", "listed"), [([503], False), ([listing(more="next")], False), ([listing()], True)]
)
def test_the_pods_are_listed_once_a_whole_list_has_arrived(tmp_path, answers, listed):
    assert follow(tmp_path, *answers)[1].listed.is_set() == listed


@pytest.mark.parametrize("fault", [HANG_UP, 503, b'{"type": "ADD'])
def test_a_broken_watch_resumes_from_its_last_version_without_a_list(tmp_path, fault):
    added = {"type": "ADDED", "object": stored_pod("a", 1, version="6")}
    server, _, _ = follow(tmp_path, listing(), (added,), fault)
    assert watches(server) == [False, True, True, True]
    assert server.calls[-1].query["resourceVersion"] == "6"


def test_a_long_outage_ends_in_a_new_list(tmp_path):
    server, _, _ = follow(tmp_path, listing(), *[503] * 5)
    assert watches(server) == [False, *[True] * 5, False]


def test_a_busy_server_is_given_the_time_that_it_asks_for_and_no_new_list(tmp_path, delays):
    server, _, _ = follow(tmp_path, listing(), *map(throttled, [7] * 5 + [10**9]))
    assert watches(server) == [False, *[True] * 7]
    assert delays == [7] * 5 + [120]


def test_a_watch_that_ends_resumes_from_its_last_bookmark(tmp_path):
    events = (
        {"type": "ADDED", "object": stored_pod("b", 1, version="6")},
        {"type": "DELETED", "object": stored_pod("a", 1, version="7")},
        {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}},
    )
    server, pods, changed = follow(tmp_path, listing(stored_pod("a", 1)), events)
    assert [call.query["resourceVersion"] for call in server.calls] == ["0", "5", "9"]
    assert {call.query["fieldSelector"] for call in server.calls} == {"spec.nodeName=here"}
    assert (pods.pod("a"), pods.pod("b").name, changed) == (None, "b", ["a", "b"])


def test_an_expired_watch_lists_nothing_older_and_forgets_what_went_meanwhile(tmp_path, complaints):
    before = listing(stored_pod("stays", 1), stored_pod("goes", 1))
    after = listing(stored_pod("stays", 1), stored_pod("new", 1))
    server, pods, changed = follow(tmp_path, before, EXPIRED, after)
    assert server.calls[2].query == {"fieldSelector": "spec.nodeName=here", "resourceVersion": "5"}
    assert (pods.pod("goes"), changed) == (None, ["stays", "goes", "new"])
    assert not complaints()


@pytest.mark.parametrize("status", [410, 504])
def test_a_server_that_lacks_our_version_is_asked_for_its_latest_in_pages(tmp_path, status):
    pages = listing(stored_pod("a", 1), version="2", more="next"), listing(stored_pod("b", 1), version="2")
    server, _, changed = follow(tmp_path, listing(), EXPIRED, status, *pages)
    assert [call.query.get("resourceVersion") for call in server.calls[-4:]] == ["5", None, None, "2"]
    assert (server.calls[-2].query["continue"], changed) == ("next", ["a", "b"])


@pytest.mark.parametrize("fault", [503, 403, b"<html>a proxy's page\n"])
def test_a_lasting_fault_is_logged_once_and_the_cache_stays(tmp_path, complaints, fault):
    _, pods, _ = follow(tmp_path, listing(stored_pod("a", 1)), *[fault] * 5)
    assert pods.pod("a")
    assert len(complaints()) == 1


def test_a_kind_that_is_not_installed_is_logged_with_the_remedy(tmp_path, complaints):
    def watch(api):
        return Informer(api, "reports", REPORTS, print, print, remedies=READ_REMEDIES).run()

    FakeApi(404).drive(tmp_path, watch, until_calls=2)
    assert ["kubectl apply -k deploy/reports" in record.getMessage() for record in complaints()] == [True]


def test_an_unreadable_pod_is_logged_once_and_does_not_hide_the_others(tmp_path, complaints):
    bad = stored_pod("bad", "lots")
    _, pods, _ = follow(tmp_path, listing(bad, stored_pod("good", 1)), ({"type": "MODIFIED", "object": bad},))
    assert pods.pod("good")
    assert ["'bad'" in record.getMessage() for record in complaints()] == [True]


def test_a_listener_that_fails_does_not_end_the_watch(tmp_path, complaints):
    _, pods, _ = follow(tmp_path, listing(stored_pod("a", 1), stored_pod("b", 1)), listener={"b": None}.pop)
    assert pods.pod("b")
    assert [record.exc_info[0] for record in complaints()] == [KeyError]


def test_long_lines_and_unicode_line_ends_do_not_break_a_watch(tmp_path):
    annotations = {"note": "\x85\u2028" * 50_000, "cpuwarden/smt": "spread"}
    added = {"type": "ADDED", "object": stored_pod("a", 1, annotations=annotations)}
    _, pods, _ = follow(tmp_path, listing(), (added,))
    assert pods.pod("a").annotations == {"cpuwarden/smt": "spread"}


def test_a_mirror_pod_is_found_by_the_kubelets_uid_but_cannot_pose_as_another_pod(tmp_path):
    def mirror(name, of):
        return stored_pod(name, 8, annotations={"kubernetes.io/config.mirror": of})

    _, pods, _ = follow(
        tmp_path, listing(mirror("fake", "db"), stored_pod("db", 2), mirror("etcd", "abc123"))
    )
    assert (pods.pod("abc123").name, pods.pod("abc123").static) == ("etcd", True)
    assert pods.pod("db").name == "db"


def test_a_container_that_has_not_started_keeps_its_size_while_a_resize_is_deferred(tmp_path):
    deferred = stored_pod("a", 7) | {
        "status": {"conditions": [{"type": "PodResizePending", "status": "True"}]}
    }
    _, pods, _ = follow(tmp_path, listing(stored_pod("a", 1)), ({"type": "MODIFIED", "object": deferred},))
    assert pods.pod("a").requests.millicpu == 1000


def test_a_resize_counts_only_once_the_kubelet_has_accepted_it():
    sent = stored_pod("a", 8) | {"status": {"containerStatuses": [{"name": "app"}]}}
    assert read_pod(raw(sent)).pod.requests.millicpu == 8000
    sent["status"]["containerStatuses"][0]["allocatedResources"] = {"cpu": "2", "memory": "64Mi"}
    (container,) = read_pod(raw(sent)).pod.containers
    assert container.resources.guaranteed
    assert container.resources.requests.millicpu == 2000
