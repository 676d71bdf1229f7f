"""The checkpoints that `agent --prepare` and `status -o checkpoint` write for a static kubelet."""

import hashlib
import json
import random
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from cpuwarden.config import KubeletSettings, settings_from_fields
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import WardenError
from cpuwarden.core.pods import Role
from cpuwarden.core.settings import NumaPolicy, NumaScope, PolicyOption
from cpuwarden.kubelet.checkpoint import parse_checkpoint, render_checkpoint
from cpuwarden.kubelet.discovery import find_kubelet
from cpuwarden.kubelet.handover import kubelet_checkpoint
from cpuwarden.kubelet.prepare import prepare
from cpuwarden.linux.files import short_address
from tests.support.builders import F8, N16, S8, container, cpus, machine, pod, pools, unplugged
from tests.support.fake_cgroups import FakeKernel

STRICT = {"cpuManagerPolicyOptions": {"strict-cpu-reservation": "true"}}
TWO_NODES = machine(sockets=2, cores=4)
DROP_IN = Path(__file__).parents[2] / "deploy/systemd/kubelet.service.d/90-cpuwarden.conf"


class Node:
    def __init__(self, root):
        self.root, self.kernel = root, FakeKernel(2, "0-15")
        self.file = self.write("var/lib/kubelet/cpu_manager_state", "")
        self.copy = self.file.with_name("cpu_manager_state.refused")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self.root / path

    def checkpoint(self, shared, policy="static", **pods):
        """A pod is its app's CPU list, or such lists by container."""
        named = {uid: each if isinstance(each, dict) else {"app": each} for uid, each in pods.items()}
        grants = {uid: {name: cpus(held) for name, held in each.items()} for uid, each in named.items()}
        self.file.write_text(render_checkpoint(policy, cpus(shared), grants))

    def run(self, uid, on, shares, *, qos="", crio=False):
        container_id = hashlib.sha256(uid.encode()).hexdigest()
        self.kernel.create(f"/kubepods{qos}/pod{uid}/{container_id}", on)
        if crio:
            folder = f"run/containers/storage/overlay-containers/{container_id}/userdata"
            said = {"io.kubernetes.pod.uid": uid, "io.kubernetes.container.name": "app"}
        else:
            folder = f"run/containerd/io.containerd.runtime.v2.task/k8s.io/{container_id}"
            said = {"io.kubernetes.cri.sandbox-uid": uid, "io.kubernetes.cri.container-name": "app"}
        bundle = {"annotations": said, "linux": {"resources": {"cpu": {"shares": shares}}}}
        self.write(f"{folder}/config.json", json.dumps(bundle))

    def prepare(self, topology=F8, **fields):
        loaded = settings_from_fields({"cpuManagerPolicy": "static", "reservedSystemCPUs": "0", **fields})
        return prepare(KubeletSettings(**vars(loaded)), topology, self.kernel.cgroups, root=self.root)

    def written(self):
        assert parse_checkpoint(self.file.read_text(), "file").checksum_ok
        state = json.loads(self.file.read_text())
        return state["defaultCpuSet"], state.get("entries", {})


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_a_file_that_the_kubelet_accepts_is_not_touched(node):
    node.checkpoint("0,3-7", a="1-2")
    before = node.file.stat()
    assert node.prepare(reservedSystemCPUs="0,5").startswith("nothing to prepare")
    assert (node.file.stat().st_ino, node.copy.exists()) == (before.st_ino, False)


@pytest.mark.parametrize(
    ("topology", "fields", "shared", "a"),
    [
        (unplugged(F8, "7"), {}, "0,4-6", "1-2"),
        (unplugged(F8, "2"), {}, "0,5-7", "1,4"),
        (machine(cores=12), {}, "0,4-11", "1-2"),
        (F8, {"reservedSystemCPUs": "0-1"}, "0-1,5-7", "2,4"),
        (F8, STRICT, "4-7", "1-2"),
    ],
)
def test_containers_keep_the_cpus_that_hold_and_the_original_is_saved(node, topology, fields, shared, a):
    node.checkpoint("0,4-7", a="1-2", b="3")
    original = node.file.read_bytes()
    assert node.prepare(topology, **fields).startswith("repaired")
    assert node.written() == (shared, {"a": {"app": a}, "b": {"app": "3"}})
    assert node.prepare(topology, **fields).startswith("nothing to prepare")
    assert node.copy.read_bytes() == original


def test_an_init_container_goes_on_sharing_with_the_apps_which_stay_apart(node):
    node.checkpoint("0,5-7", a={"init": "2-3", "x": "1-2", "y": "3-4"})
    node.prepare(unplugged(F8, "2-3"))
    assert node.written() == ("0,7", {"a": {"init": "1,4", "x": "1,5", "y": "4,6"}})


def test_on_a_machine_that_is_too_small_every_pod_keeps_an_entry(node):
    node.checkpoint("0,4", a="1,5", b="2,6", c="3,7")
    assert "1 of its 2" in node.prepare(unplugged(S8, "4-7"))
    assert node.written() == ("0", {"a": {"app": "1"}, "b": {"app": "2"}, "c": {"app": "3"}})


def test_under_a_binding_policy_a_grant_moves_whole_if_its_node_is_full(node):
    node.checkpoint("0,4-7", a="1-2", b="3")
    node.prepare(unplugged(TWO_NODES, "2"), topologyManagerPolicy="single-numa-node")
    assert node.written()[1] == {"a": {"app": "4-5"}, "b": {"app": "3"}}


def test_a_pod_that_cannot_be_saved_is_named(node):
    node.checkpoint("0", a="1-7")
    assert "pod a may be ended" in node.prepare(unplugged(F8, "7"), topologyManagerPolicy="restricted")


def test_a_strict_reservation_leaves_one_shared_cpu(node):
    node.checkpoint("0", a="1-7")
    node.prepare(**STRICT)
    assert node.written() == ("7", {"a": {"app": "1-6"}})


def test_a_container_that_a_guard_has_moved_stays_there(node):
    node.checkpoint("0,3-7", a="1-2")
    node.run("a", "1,7", 2048)
    node.prepare(unplugged(F8, "2"))
    assert node.written()[1] == {"a": {"app": "1,7"}}


def test_pod_level_entries_are_kept(node):
    node.file.write_bytes((Path(__file__).parent / "states/state-v4-pod-entries.json").read_bytes())
    node.prepare(unplugged(F8, "6"))
    state = parse_checkpoint(node.file.read_text(), "file")
    assert (state.checksum_ok, *map(str, state.pod_entries.values())) == (True, "1-3,5")


@pytest.mark.parametrize("crio", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0" * 90,
        '{"policyName":"static","defaultCpuSet":"0,',
        '{"policyName":"static","defaultCpuSet":"0-7","entries":{"a":{"app":"7"}},"checksum":5}',
        '{"policyName":"none","defaultCpuSet":"","checksum":1353318690}',
    ],
)
def test_without_a_true_file_the_grants_are_taken_from_the_running_containers(node, text, crio):
    node.file.write_text(text)
    node.run("a", "3-4", 2048, crio=crio)
    node.run("fraction", "0-1", 2560, crio=crio)
    node.run("unpinned", "0-1", 2048, crio=crio)
    node.run("burstable", "5", 1024, qos="/burstable", crio=crio)
    node.prepare()
    assert node.written() == ("0-2,5-7", {"a": {"app": "3-4"}})


def test_a_pod_whose_init_container_may_find_no_room_is_left_to_the_kubelet(node):
    node.run("a", "1-4", 4096)
    node.run("b", "5-6", 2048)
    node.write("var/lib/kubelet/pods/a/containers/init/log", "")
    assert "pod a is left to the kubelet" in node.prepare()
    assert node.written()[1] == {"b": {"app": "5-6"}}


def test_a_change_to_the_none_policy_is_found_in_the_unit_beside_the_drop_in(node):
    node.checkpoint("0,3-7", a="1-2")
    node.write("etc/systemd/system/kubelet.service", "[Service]\nExecStart=/bin/kubelet --reserved-cpus=0\n")
    node.write(f"etc/systemd/system/kubelet.service.d/{DROP_IN.name}", DROP_IN.read_text())
    prepare(find_kubelet(None, node.root), F8, node.kernel.cgroups, root=node.root)
    assert node.file.read_text() == '{"policyName":"none","defaultCpuSet":"","checksum":1353318690}'


def test_nothing_is_written_on_a_guess(node):
    node.checkpoint("0,3-7", a="1-2")
    unknown_settings = KubeletSettings(**vars(settings_from_fields({})))
    with pytest.raises(WardenError, match="settings were not found"):
        prepare(unknown_settings, F8, node.kernel.cgroups, root=node.root)
    with pytest.raises(WardenError, match="left as it is, since the kubelet would not start"):
        node.prepare(reservedSystemCPUs="9")
    node.file.write_text('{"policyName":"static","claims":{}}')
    with pytest.raises(WardenError, match="format that is not known"):
        node.prepare()
    assert not node.copy.exists()


def test_the_file_of_a_kubelet_that_listens_is_not_touched(node):
    path = node.write("var/lib/kubelet/pod-resources/other", "").with_name("kubelet.sock")
    with socket.socket(socket.AF_UNIX) as listener, short_address(path) as address:
        listener.bind(address)
        listener.listen()
        assert "while the kubelet runs" in node.prepare()
        assert node.file.read_text() == ""
    assert node.prepare().startswith("repaired")


def test_any_repaired_file_meets_the_kubelets_rules_and_keeps_what_holds(node):
    chance = random.Random(1)
    for _ in range(60):
        order = chance.sample(range(1, 16), 12)
        held = {f"p{n}": set(order[3 * n : 3 * n + chance.randint(1, 3)]) for n in range(4)}
        shared = set(range(16)).difference(*held.values())
        node.checkpoint(str(CpuSet.of(shared)), **{uid: str(CpuSet.of(each)) for uid, each in held.items()})
        gone, reserved = chance.sample(range(1, 16), 2)
        node.prepare(unplugged(N16, str(gone)), reservedSystemCPUs=f"0,{reserved}")
        pool, entries = node.written()
        after = {uid: set(cpus(each["app"])) for uid, each in entries.items()}
        everything = [*cpus(pool), *(cpu for each in after.values() for cpu in each)]
        assert sorted(everything) == [cpu for cpu in range(16) if cpu != gone]
        assert {0, reserved} <= set(cpus(pool))
        for uid, before in held.items():
            assert len(after[uid]) == len(before)
            assert before - {gone, reserved} <= after[uid]


def handed_over(*pods, topology=TWO_NODES, **fields):
    """Each pod comes with the CPU lists of its running containers."""
    assignments = Assignments(pools(topology, **fields))
    for each, held in pods:
        grants = PodAssignment.from_grants(each.uid, {name: cpus(listed) for name, listed in held.items()})
        assignments = assignments.changed([replace(grants, pod=each)])
    return json.loads(kubelet_checkpoint(assignments))["entries"]


BIG_INIT = pod("p", container(4, "init", Role.INIT), container(2))


@pytest.mark.parametrize("scope", NumaScope)
def test_a_finished_init_container_is_handed_over_with_an_entry_of_its_full_size(scope):
    entries = handed_over((BIG_INIT, {"app": "6-7"}), numa_policy=NumaPolicy.RESTRICTED, numa_scope=scope)
    assert entries == {"p": {"app": "6-7", "init": "4-7"}}


def test_a_container_that_opted_out_gets_the_entry_that_the_kubelet_would_insist_on():
    assert handed_over((pod("p", container(2), choices={"cpus": "shared"}), {})) == {"p": {"app": "1-2"}}


def test_pods_that_the_kubelet_would_end_are_named():
    pods = [(BIG_INIT, {"app": "6-7"}), (pod("q", container(1)), {"app": "4"})]
    with pytest.raises(WardenError, match=r"pods: default/p \(.*init cannot be aligned[^,]*;"):
        handed_over(*pods, numa_policy=NumaPolicy.RESTRICTED)
    with pytest.raises(WardenError, match=r"default/q \(full-pcpus-only"):
        handed_over(*pods, topology=S8, options=[PolicyOption.FULL_PCPUS_ONLY])


def test_without_a_binding_policy_a_short_init_entry_keeps_the_pod_running():
    entries = handed_over((BIG_INIT, {"app": "6-7"}), (pod("q", container(5)), {"app": "1-5"}))
    assert entries["p"] == {"app": "6-7", "init": "6-7"}
