"""Saved state is a hint, and the manager always starts."""

import errno
import itertools
import json
import threading

import pytest

from cpuwarden.core.errors import WardenError
from cpuwarden.core.pods import Role
from cpuwarden.core.settings import CpuPolicy, PolicyOption
from cpuwarden.core.stock_kubelet import checkpoint_objection
from cpuwarden.formats.state import SavedState, render_state
from cpuwarden.kubelet.checkpoint import parse_checkpoint
from cpuwarden.kubelet.handover import kubelet_checkpoint
from cpuwarden.node import store as state
from cpuwarden.runtimes.deadline import Deadline
from tests.support.builders import S8, best_effort, container, cpus, guaranteed, pod, settings, unplugged
from tests.support.campaign import Killed
from tests.support.fake_cgroups import fail
from tests.support.fake_node import FakeNode


def test_a_kill_at_any_write_leaves_no_placement_or_the_whole_of_it(tmp_path_factory, version, agent):
    for last_write in itertools.count(1):
        node = FakeNode(tmp_path_factory.mktemp("state"), version, agent=agent)
        node.add(best_effort("b"))
        node.kernel.writes.clear()

        def die(*_, node=node, last_write=last_write):
            if len(node.kernel.writes) == last_write:
                raise Killed

        node.kernel.after_write = die
        try:
            node.add(guaranteed("g", 2))
        except Killed:
            node.kernel.after_write = lambda *_: None
        else:
            break
        node.restart()
        node.check()
        assert (str(node.assignments.held("g", "app")), node.cpus("b")) in [("", "0-7"), ("1-2", "0,3-7")]
    assert last_write > 3


@pytest.mark.parametrize("keep", [0, 40], ids=["empty", "cut-off"])
def test_a_damaged_state_is_set_aside_and_running_containers_stay_where_they_are(make_node, keep):
    node = make_node()
    node.add(guaranteed("gone", 2))
    node.add(guaranteed("g", 2))
    node.remove("gone")
    path = node.state_dir / "state.json"
    damaged = path.read_bytes()[:keep]
    path.write_bytes(damaged)
    node.kernel.writes.clear()
    node.restart()
    assert [node.cpus("g"), node.kernel.writes] == ["3-4", []]
    assert (node.state_dir / "state.json.corrupt").read_bytes() == damaged
    node.check()


def test_a_newer_releases_state_is_left_as_it_is_while_cpus_are_enforced(tmp_path, version):
    node = FakeNode(tmp_path, version, agent=True)
    node.add(guaranteed("g", 2))
    path = tmp_path / "state.json"
    path.write_bytes(b'{"version": 99}')
    node.restart()
    node.add(guaranteed("h", 2))
    assert [node.cpus("g"), node.cpus("h"), node.conditions] == ["1-2", "3-4", ["state-not-saved"]]
    assert [each.read_bytes() for each in tmp_path.glob("state.json*")] == [b'{"version": 99}']


def test_pods_that_replay_in_reverse_keep_their_cpus_with_no_write(make_node):
    node = make_node(options=[PolicyOption.FULL_PCPUS_ONLY])
    node.add(guaranteed("four", 4))
    node.add(guaranteed("two", 2))
    node.kernel.writes.clear()
    node.restart(reverse=True)
    assert [node.cpus("four"), node.cpus("two"), node.kernel.writes] == ["1-4", "5-6", []]
    assert node.listener.notices == []


def test_after_a_reboot_pods_get_their_earlier_cpus_in_any_order(make_node):
    node = make_node()
    pods = [guaranteed("a", 2), guaranteed("b", 3)]
    for each in pods:
        node.add(each)
    for each in pods:
        node.drop(each.uid)
    node.restart()
    assert str(node.assignments.shared) == "0-7"
    for each in reversed(pods):
        node.add(each)
    assert [node.cpus("a"), node.cpus("b")] == ["1-2", "3-5"]


def test_a_restart_with_a_sibling_offline_is_clean(make_node):
    node = make_node(unplugged(S8, "7"))
    node.add(guaranteed("g", 2))
    node.kernel.writes.clear()
    node.restart()
    assert [node.cpus("g"), node.kernel.writes] == ["1,5", []]


def test_a_change_of_policy_needs_no_help(make_node):
    node = make_node(policy=CpuPolicy.NONE)
    node.add(guaranteed("g", 2))
    node.add(best_effort("b"))
    for policy, pinned, pool, quota in [
        (CpuPolicy.STATIC, "1-2", "0,3-7", None),
        (CpuPolicy.NONE, "0-7", "0-7", 200000),
    ]:
        node.settings = settings(policy=policy)
        node.restart()
        assert [node.cpus("g"), node.cpus("b")] == [pinned, pool]
        assert node.quota(node.running("g").cgroup) == node.quota(node.sandboxes["g"].cgroup) == quota
        node.check()


def test_the_kernel_outranks_a_stale_state(tmp_path, version):
    # A partition would not let a write of its cpuset move it.
    node = FakeNode(tmp_path, version, agent=True, kernel_partitions=False)
    node.add(guaranteed("g", 2))
    node.kernel.set_cpus(node.running("g").cgroup, "5-6")
    node.restart()
    assert node.cpus("g") == "5-6"
    node.check()


def test_a_pool_as_large_as_a_degraded_containers_request_is_not_taken_for_its_grant(tmp_path, version):
    node = FakeNode(tmp_path, version, agent=True, options=[PolicyOption.STRICT_RESERVATION])
    node.add(guaranteed("five", 5))
    node.add(pod("short", container(1, "first"), container(1), choices={"when-full": "shared"}))
    before = [node.cpus("five"), node.cpus("short", "first"), node.cpus("short")]
    node.restart(reverse=True)
    assert [node.cpus("five"), node.cpus("short", "first"), node.cpus("short")] == before == ["1-5", "6", "7"]
    assert node.row("short").state == "degraded"


@pytest.mark.parametrize(("cut", "kept"), [(None, ["g", "h"]), (-9, ["g"])], ids=["whole", "cut-short"])
def test_a_draft_that_a_crash_kept_from_being_synced_is_the_state(make_node, monkeypatch, cut, kept):
    node = make_node()
    node.add(guaranteed("g", 2))
    with monkeypatch.context() as patch:
        patch.setattr(state.StateStore, "_sync", lambda store: None)
        node.add(guaranteed("h", 2))
    draft = node.state_dir / ".state.json.new"
    draft.write_bytes(draft.read_bytes()[:cut])
    assert list(state.StateStore(node.state_dir, read_only=True).load().pods) == kept
    assert list(state.StateStore(node.state_dir).load().pods) == kept
    assert list(json.loads((node.state_dir / "state.json").read_text())["pods"]) == kept


def test_a_sync_that_hangs_holds_up_no_draft_and_commits_none_unsynced(tmp_path, monkeypatch):
    syncing, answered, synced = threading.Event(), threading.Event(), []

    def hanging(path):
        before = path.is_file() and (path.read_bytes(), (tmp_path / "state.json").exists())
        syncing.set()
        assert answered.wait(60)
        synced.append(before)

    monkeypatch.setattr(state, "sync", hanging)
    store = state.StateStore(tmp_path)
    first, second = (SavedState(kubelet_options=[name]) for name in ("first", "second"))
    store.save(first)
    assert syncing.wait(60)
    store.save(second, Deadline(30))
    seen_by_a_restart = state.StateStore(tmp_path, read_only=True).load()
    answered.set()
    store.flush()
    assert seen_by_a_restart == second
    assert synced == [(render_state(first), False), (render_state(second), False), False]
    assert {it.name: it.read_bytes() for it in tmp_path.iterdir()} == {"state.json": render_state(second)}


def test_a_full_disk_stops_nothing_and_is_reported_once(make_node, monkeypatch, caplog):
    def full(path, data):
        raise fail(errno.ENOSPC, str(path))

    node = make_node()
    with monkeypatch.context() as patch:
        patch.setattr(state, "write_draft", full)
        node.add(guaranteed("g", 2))
        node.check()
        assert any("No space left" in note for note in node.status().notes)
    assert len([record for record in caplog.records if "No space left" in record.message]) == 1
    node.check()
    assert json.loads((node.state_dir / "state.json").read_text())["pods"]["g"]["cpus"] == {"app": "1-2"}


def test_a_second_manager_on_the_state_folder_is_refused(tmp_path):
    with (
        state.lock_state_dir(tmp_path),
        pytest.raises(WardenError, match="already running"),
        state.lock_state_dir(tmp_path),
    ):
        pass


@pytest.mark.parametrize("options", [(), [PolicyOption.STRICT_RESERVATION]])
def test_the_checkpoint_suits_a_kubelet_and_covers_finished_init_containers(tmp_path, options):
    node = FakeNode(tmp_path, agent=True, root="0-5", options=options)
    node.add(pod("p", container(1, "init", Role.INIT), container(2)))
    written = parse_checkpoint(kubelet_checkpoint(node.assignments), "checkpoint")
    assert written.entries == {"p": {"app": cpus("1-2"), "init": cpus("1")}}
    assert str(written.shared) == ("3-7" if options else "0,3-7")
    objection = checkpoint_objection(
        settings=node.settings,
        online=node.topology.online,
        reserved=node.assignments.pools.reserved,
        policy=written.policy,
        shared=written.shared,
        entries=written.entries,
        checksum_ok=written.checksum_ok,
    )
    assert objection is None


def test_an_error_in_the_first_decision_unpins_nothing(make_node, monkeypatch):
    node = make_node()
    node.add(guaranteed("g", 2))
    with monkeypatch.context() as patch:
        patch.setattr("cpuwarden.node.manager.decide", lambda state, event: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            node.restart()
    node.kernel.writes.clear()
    node.synchronize()
    node.reconcile()
    assert [node.cpus("g"), node.kernel.writes] == ["1-2", []]
