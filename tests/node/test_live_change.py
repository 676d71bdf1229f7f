"""Hotplug, new settings and resizes, with nothing drained."""

import pytest

from cpuwarden.config import load_settings
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import NoticeKind
from cpuwarden.node.inputs import SettingsWatch
from tests.support.builders import best_effort, cpus, guaranteed, machine
from tests.support.fake_node import FakeNode, in_time


def moves(node):
    return [notice.message for notice in node.listener.notices if notice.kind is NoticeKind.MOVED]


def plug(node, offline):
    """Hotplug beneath a root that has every CPU, as the top cgroup does."""
    node.set_offline(offline)
    node.kernel.set_cpus(node.names.root, node.topology.online)
    node.check()


def test_a_cpu_that_goes_offline_is_replaced(make_node):
    node = make_node()
    node.add(guaranteed("g", 2))
    node.add(best_effort("b"))
    plug(node, "2")
    assert [node.cpus("g"), node.cpus("b")] == ["1,3", "0,4-7"]
    assert moves(node) == ["moved from CPUs 1-2 to CPUs 1,3: CPU 2 is offline"]
    plug(node, "")
    assert [node.cpus("g"), node.cpus("b")] == ["1,3", "0,2,4-7"]


def test_with_no_spare_cpu_it_is_degraded_until_there_is_one(make_node):
    node = make_node(machine(cores=3))
    node.add(guaranteed("g", 2))
    plug(node, "2")
    assert [node.row("g").state, node.cpus("g")] == ["degraded", "1"]
    plug(node, "")
    assert [node.row("g").state, node.cpus("g")] == ["running", "1-2"]


def test_a_container_that_may_not_move_waits_for_its_cpu_across_a_restart(make_node):
    node = make_node()
    node.add(guaranteed("g", 2, choices={"moves": "never"}))
    plug(node, "2")
    node.restart()
    assert [node.row("g").state, node.cpus("g")] == ["degraded", "1"]
    plug(node, "")
    assert node.cpus("g") == "1-2"


@pytest.mark.parametrize("restart", [False, True])
def test_tasks_that_v1_moved_out_of_an_emptied_cpuset_go_back(tmp_path, agent, restart):
    node = FakeNode(tmp_path, 1, agent=agent)
    node.add(guaranteed("g", 1))
    instance, child = node.running("g"), node.make_child("g", "app")
    node.reconcile()
    node.set_offline("1")
    assert node.kernel.cpuset.home[instance.pid] != instance.cgroup
    if restart:
        node.restart()
    node.check()
    assert [node.kernel.cpuset.home[instance.pid], node.cpus("g")] == [instance.cgroup, "2"]
    assert node.kernel.cpuset.groups[child].tasks


def test_v1_cgroups_regain_a_cpu_top_down_and_other_parents_are_reported(tmp_path, agent):
    node = FakeNode(tmp_path, 1, machine(cores=4), agent=agent)
    node.add(best_effort("b"))
    for offline in ("1", ""):
        node.set_offline(offline)
        node.check()
    assert node.cpus("b") == "0,2-3"
    assert any("CPUs 1 are online again" in note for note in node.status().notes)
    node.kernel.set_cpus(node.names.root, "0-3")
    node.kernel.writes.clear()
    node.check()
    paths = [path for path, _, _ in node.kernel.writes]
    assert [node.cpus("b"), paths[0], paths] == ["0-3", node.names.kubepods, sorted(paths)]
    assert not any("online again" in note for note in node.status().notes)


def test_a_narrower_root_moves_only_what_it_must(make_node):
    node = make_node()
    node.add(guaranteed("stays", 2))
    node.add(guaranteed("moves", 2))
    node.set_root("0-2,5-7")
    node.check()
    assert [node.cpus("stays"), node.cpus("moves")] == ["1-2", "5-6"]
    assert moves(node) == ["moved from CPUs 3-4 to CPUs 5-6: CPUs 3-4 are outside the root cgroup's cpuset"]


def test_a_reservation_that_grows_onto_a_grant_moves_one_cpu(make_node):
    node = make_node()
    node.add(guaranteed("g", 2))
    node.reconfigure(reserved="0,2")
    assert node.cpus("g") == "1,3"
    with pytest.raises(InputError, match="no CPU is usable"):
        node.reconfigure(allowed_cpus=cpus("40"))
    node.check()
    assert node.cpus("g") == "1,3"


def test_a_resize_keeps_cpus_and_the_file_follows(make_node, agent):
    node = make_node()
    node.add(guaranteed("g", 2))
    placement = node.placements["g", "app"]
    assert placement.env == {"CPUWARDEN_CPUS": "1-2"}
    for count, expected in [(4, "1-4"), (2, "1-2"), (8, "1-2")]:
        node.resize(guaranteed("g", count))
        assert [node.cpus("g"), placement.cpus_file.read_text()] == [expected, f"{expected}\n"]
        node.check()
    assert node.row("g").state == ("degraded" if agent else "running")
    assert "8" in node.row("g").message
    assert placement.cpus_file.stat().st_mode & 0o777 == 0o444


def test_a_resize_that_had_to_wait_happens_when_there_is_room(make_node):
    node = make_node()
    node.add(guaranteed("g", 2))
    node.add(guaranteed("other", 4))
    node.resize(guaranteed("g", 4))
    assert node.cpus("g") == "1-2"
    node.remove("other")
    assert [node.cpus("g"), node.row("g").message] == ["1-4", ""]


def test_a_pod_uid_cannot_lead_a_cpus_file_out_of_its_folder(tmp_path):
    node = FakeNode(tmp_path)
    assert (
        node.manager.enforcer.files.provide("..", "../x", cpus("1"), in_time())
        .resolve()
        .is_relative_to(tmp_path / "cpus")
    )


@pytest.fixture
def watched(tmp_path):
    path = tmp_path / "warden.yaml"

    def write(text):
        path.write_text(f"apiVersion: cpuwarden/v1\nkind: WardenConfiguration\n{text}\n")

    write("minSharedCPUs: 1")
    return write, SettingsWatch(lambda: load_settings([path]), [path])


def test_changed_settings_are_taken_once_the_file_is_steady(watched):
    write, watch = watched
    applied = []
    write("minSharedCPUs: 22")
    assert [watch.poll(applied.append) for _ in range(3)] == [False, True, False]
    assert [settings.min_shared_cpus for settings in applied] == [22]
    assert watch.reload(applied.append)


def test_settings_that_change_again_while_they_are_applied_are_read_again(watched):
    write, watch = watched
    write("minSharedCPUs: 22")
    assert watch.reload(lambda settings: write("minSharedCPUs: 333"))
    assert [watch.poll(lambda settings: None) for _ in range(3)].count(True) == 1
    assert watch.loaded.settings.min_shared_cpus == 333


def test_settings_that_change_during_the_start_are_read_again(watched, tmp_path):
    write, _ = watched
    paths = [tmp_path / "warden.yaml"]
    watch = SettingsWatch(lambda: load_settings(paths), paths, check=lambda _: write("minSharedCPUs: 22"))
    assert [watch.poll(lambda settings: None) for _ in range(3)].count(True) == 1
    assert watch.loaded.settings.min_shared_cpus == 22


def test_invalid_settings_are_reported_once_and_the_old_ones_stay(watched, caplog):
    write, watch = watched
    write("minSharedCPUs: many")
    assert not any(watch.poll(pytest.fail) for _ in range(4))
    assert watch.loaded.settings.min_shared_cpus == 1
    assert "minSharedCPUs" in watch.conditions[0].message
    assert len([record for record in caplog.records if "not in force" in record.message]) == 1
