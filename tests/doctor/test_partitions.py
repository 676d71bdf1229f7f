"""Nodes whose pinned containers are cpuset partitions, which take their CPUs from every other cgroup."""

import pytest
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.core.cgroups.names import ancestors
from tests.support.nodes import busy_node, doctor, managed_node, narrow_root_node

SOUND = {"findings": [], "skipped": []}


def partition(node, leaf, state="root", *, cpus="1-2", left="0,3-7"):
    for path in (leaf, *ancestors(leaf)[:-1]):
        node.files[f"{node.folder(path)}/cpuset.cpus.exclusive.effective"] = cpus
    node.files[f"{node.folder(leaf)}/cpuset.cpus.partition"] = state
    for path in ancestors(leaf) if "invalid" not in state else ():
        node.files[f"{node.folder(path)}/cpuset.cpus.effective"] = left


def guarded_node():
    node = busy_node()
    node.guard()
    return node


@pytest.mark.parametrize("state", ["root", "isolated"])
@pytest.mark.parametrize("make", [busy_node, guarded_node, managed_node])
def test_a_sound_node_with_a_partition_has_no_finding_and_nor_has_its_capture(tmp_path, make, state):
    node = make()
    partition(node, node.cgroup_of["db"], state)
    root, capture = node.save(tmp_path / "node"), tmp_path / "node.tar.gz"
    CliRunner().invoke(cpuwarden, ["capture", "--machine", str(root), str(capture)])
    assert doctor("--machine", root) == doctor("--machine", capture) == SOUND


def test_a_partition_in_a_child_cgroup_still_belongs_to_its_container(tmp_path):
    node = managed_node(mixed=["app"])
    child = f"{node.cgroup_of['db']}/cgroup-child"
    node.cgroup(child, "1-2")
    partition(node, child, "isolated")
    assert doctor("--machine", node.save(tmp_path)) == SOUND


def test_a_narrow_root_lacks_only_the_cpus_that_no_pod_took(tmp_path):
    node = narrow_root_node(2)
    partition(node, node.pod("db", "6-7", granted="6-7"), cpus="6-7", left="0-1,8-39")
    first = doctor("--machine", node.save(tmp_path))["findings"][0]
    assert "hands out CPUs 2-5, which" in first["message"]


def test_a_root_that_was_narrowed_past_a_partition_lacks_its_cpus_as_it_does_for_the_agent(tmp_path):
    node = narrow_root_node(2)
    partition(node, node.pod("db", "6-7", granted="6-7"), cpus="6-7", left="0-1,8-39")
    node.cgroup("/pods.slice", "0-1,8-39")
    root, capture = node.save(tmp_path / "node"), tmp_path / "node.tar.gz"
    CliRunner().invoke(cpuwarden, ["capture", "--machine", str(root), str(capture)])
    for machine in (root, capture):
        assert "hands out CPUs 2-7, which" in doctor("--machine", machine)["findings"][0]["message"]


def test_a_partition_outside_the_pods_narrows_their_root(tmp_path):
    node = busy_node()
    node.cgroup("/machine.slice", "7")
    partition(node, "/machine.slice", cpus="7", left="0-6")
    first = doctor("--machine", node.save(tmp_path))["findings"][0]
    assert "hands out CPUs 7, which" in first["message"]


def test_an_invalid_partition_is_found_with_the_kernels_reason(tmp_path):
    node = busy_node()
    partition(node, node.cgroup_of["db"], "isolated invalid (Parent is not a partition root)")
    (finding,) = doctor("--machine", node.save(tmp_path))["findings"]
    assert (finding["id"], finding["severity"]) == ("partition-invalid", "warning")
    assert "default/db/app: isolated invalid (Parent is not a partition root)" in finding["evidence"][0]
