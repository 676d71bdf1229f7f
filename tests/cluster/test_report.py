import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from cpuwarden.cluster.overview import summarize
from cpuwarden.cluster.report import (
    MAX_FINDINGS_BYTES,
    ReportObject,
    describe_examination,
    describe_node,
    read_examination,
    read_report,
    report_object,
)
from cpuwarden.core.assignments import Assignments, PodAssignment
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.fit import largest_request
from cpuwarden.core.notices import Condition, ConditionId
from cpuwarden.core.pods import Amount
from cpuwarden.core.pools import derive_pools
from cpuwarden.core.settings import CpuPolicy, IsolatedCpus, NumaPolicy, NumaScope, PolicyOption
from lab.host import CHECKOUT
from lab.released_source import COMMIT
from tests.cluster.api_objects import NOW, corrected_node, raw, stored_report
from tests.support.builders import (
    H28,
    N16,
    S8,
    burstable,
    container,
    cpus,
    empty_node,
    guaranteed,
    machine,
    place,
    pod,
    unplugged,
)

FOUR_NODES = replace(
    machine(sockets=2, cores=8, threads=2, numa=4, l3=8),
    distances={a: {b: 10 + 7 * ((a - b) % 2) + 3 * (a != b) for b in range(4)} for a in range(4)},
    socket_ids=(1, 0),
)
MACHINES = [S8, H28, FOUR_NODES, unplugged(FOUR_NODES, "3,9"), replace(N16, isolated=cpus("12-15"))]
CHOICES = [
    {},
    {"smt": "whole-cores"},
    {"smt": "spread"},
    {"numa": "restricted"},
    {"cpus": "mixed"},
    {"isolated": "prefer"},
    {"core-kind": "efficiency"},
]

nodes_at_start = st.builds(
    empty_node,
    st.sampled_from(MACHINES),
    root=st.sampled_from([None, "0-5,7-31"]),
    reserved=st.sampled_from(["", "0", "0,4", "6"]),
    kube_reserved=st.sampled_from([Amount(), Amount(1500)]),
    options=st.sets(st.sampled_from(list(PolicyOption)), max_size=2),
    numa_policy=st.sampled_from(NumaPolicy),
    numa_scope=st.sampled_from(NumaScope),
    prefer_closest_numa_nodes=st.booleans(),
    allowed_cpus=st.sampled_from([None, cpus("0-23")]),
    min_shared_cpus=st.sampled_from([1, 4]),
    allow_mixed=st.booleans(),
    allow_split_cores=st.booleans(),
    isolated_cpus=st.sampled_from([None, *IsolatedCpus]),
    policy=st.sampled_from([CpuPolicy.STATIC] * 5 + [CpuPolicy.NONE]),
)
requests = st.tuples(st.lists(st.integers(1, 9), min_size=1, max_size=2), st.sampled_from(CHOICES))


def holding(assignments, *pods):
    for each in pods:
        assignments = place(assignments, each)
    return assignments


@given(nodes_at_start, st.lists(requests, min_size=3, max_size=6))
def test_the_core_decides_from_a_report_exactly_as_on_the_node(assignments, arrivals):
    for index, (counts, choices) in enumerate(arrivals):
        containers = [container(count, f"c{position}") for position, count in enumerate(counts)]
        arriving = pod(f"pod-{index}", *containers, choices=choices)
        remote = place(read_report(raw(stored_report("a", assignments)["report"])).assignments, arriving)
        local = place(assignments, arriving)
        if isinstance(local, Assignments):
            assert remote.pods[arriving.uid] == local.pods[arriving.uid]
            assignments = local
        else:
            assert remote == local


@pytest.mark.parametrize("topology", MACHINES)
@pytest.mark.parametrize(
    "reservation", [{"reserved": "0,6"}, {"reserved": "", "kube_reserved": Amount(1500)}]
)
def test_a_guarded_nodes_report_gives_the_kubelets_pools(topology, reservation):
    node = empty_node(topology, root="1-5", options={PolicyOption.STRICT_RESERVATION}, **reservation)
    read = read_report(raw(stored_report("a", node, mode="guard")["report"])).assignments.pools
    kubelets = derive_pools(topology, node.pools.settings, like_kubelet=True)
    assert read.like_kubelet
    assert (read.grantable, read.shareable) == (kubelets.grantable, kubelets.shareable)


@pytest.mark.parametrize("mode", ["guard", "observe"])
def test_a_reader_that_knows_of_no_modes_has_nothing_to_say_on_a_node_that_is_not_managed(mode):
    report = stored_report("a", holding(empty_node(), guaranteed("full", 7)), mode=mode)["report"]
    del report["mode"]
    assert not place(read_report(raw(report)).assignments, guaranteed("new", 4)).pods["new"].grants


def test_a_report_from_before_there_were_modes_is_read_whole():
    sent = json.loads(Path(__file__).with_name("report_version_1.json").read_text())
    read = read_report(raw(sent["report"]))
    assert (read.mode, read.degraded) == ("manage", {"default/x/app": "no room"})
    for uid, holder in sent["report"]["pods"].items():
        assert {name: str(held) for name, held in read.assignments.pods[uid].grants.items()} == holder["cpus"]
    assert read.assignments.pools.settings.allow_split_cores


def test_a_small_shared_pod_changes_nothing_in_the_report():
    before = holding(empty_node(), burstable("one", 0.1))
    assert describe_node(holding(before, burstable("two", 0.1)), {}) == describe_node(before, {})


@pytest.mark.parametrize(
    ("part", "change", "complaint"),
    [
        (None, {"version": 2}, "has version 2"),
        ("settings", {"options": ["from-the-future"]}, "from-the-future"),
        ("settings", {"reserved": "9-1"}, "runs backwards"),
        ("machine", {"cores": []}, "does not add up"),
        ("machine", {"sockets": ["0-3"]}, "does not add up"),
        ("machine", {"socketIds": [1, 2, 3]}, "does not add up"),
        ("machine", {"usable": "99"}, "no CPU is usable"),
    ],
)
def test_a_report_that_cannot_be_trusted_is_refused(part, change, complaint):
    report = stored_report("a", empty_node())["report"]
    (report[part] if part else report).update(change)
    with pytest.raises(InputError, match=complaint):
        read_report(raw(report))


def test_fields_from_a_newer_agent_are_ignored():
    report = stored_report("a", empty_node())["report"] | {"weather": "fine"}
    assert read_report(raw(report)).assignments.free == cpus("1-7")


@given(nodes_at_start, st.lists(st.integers(1, 5), max_size=6), st.sampled_from(["guard", "manage"]))
def test_the_overviews_short_cuts_find_the_same_largest_pod(assignments, counts, mode):
    # Pods that come and go under other rules leave cores split.
    for index, count in enumerate(counts):
        taken = CpuSet.of(list(assignments.free)[index :: count + 1][:count])
        assignments = assignments.changed([PodAssignment.from_grants(f"pod-{index}", {"app": taken})])
    sent = msgspec.json.decode(raw(stored_report("a", assignments, mode=mode)), type=ReportObject)
    try:
        whole = read_report(sent.report)
    except InputError:
        # A kubelet would not start with these settings.
        reject()
    room = min(whole.unrequested, whole.most_exclusive - len(whole.assignments.exclusive))
    assert summarize(sent, NOW).largest == largest_request(whole.assignments, at_most=room)


def test_however_much_is_wrong_a_report_stays_small_and_says_what_it_left_out():
    long = "\udcff\u65e5" * 5000
    conditions = [Condition(kind, long) for kind in ConditionId for _ in range(200)]
    finding = {"id": "x", "severity": "error", "message": "m", "evidence": ["e" * 500] * 500, "remedy": "r"}
    examination = describe_examination(json.dumps({"findings": [finding] * 100}).encode(), NOW)
    degraded = {f"default/pod-{index}/app": long for index in range(1000)}
    report = describe_node(empty_node(), degraded, conditions=conditions, examination=examination)
    body = raw(report_object({}, report, NOW)["report"])
    assert len(body) < 160 * 1024
    read = read_examination(body)
    assert len(msgspec.json.encode(read.findings)) <= MAX_FINDINGS_BYTES
    assert len(read.findings) + read.omitted == 100 and read.findings[0].evidence[-1] == "and 492 more"
    assert {it.id for it in read_report(body).conditions} == set(ConditionId)
    assert read_report(body).conditions[-1].message == "and 195 more"


def test_findings_in_a_later_form_do_not_keep_pods_off_the_node():
    report = stored_report("a", empty_node())["report"] | {"doctor": ["anything"]}
    assert read_report(raw(report)).assignments.free == cpus("1-7")


@pytest.mark.parametrize(("mode", "free"), [("manage", "3-7"), ("guard", ""), ("observe", "")])
def test_the_released_extender_reads_todays_reports(tmp_path, mode, free):
    """With no CPUs to give, it lets every pod pass."""
    archive = subprocess.run(["git", "archive", COMMIT, "src"], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the released commit")
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=tmp_path, check=True)
    node = corrected_node() if mode == "guard" else holding(empty_node(), guaranteed("db", 2))
    conditions, examination = [Condition("nri-off", "off")], describe_examination(b"{}", NOW)
    sent = stored_report("a", node, mode=mode, conditions=conditions, examination=examination)
    program = (
        "import sys; from cpuwarden.cluster.fleet import Fleet; fleet = Fleet(lambda: 0); "
        "fleet.put_report('a', sys.stdin.buffer.read()); print(fleet.nodes['a'].reported.free)"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(
        command, input=json.dumps(sent), cwd=tmp_path / "src", capture_output=True, text=True
    )
    assert (done.stdout.strip(), done.stderr) == (free, "")
