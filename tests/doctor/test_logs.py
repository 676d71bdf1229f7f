"""`doctor --log`."""

import bz2
import gzip
import json
import lzma
import os
import pty
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.doctor.log_patterns import PATTERNS
from cpuwarden.doctor.logs import MAX_LINE_LENGTH, explain_blocks, explain_log
from tests.support.mutations import damaged
from tests.support.nodes import doctor, narrow_root_node
from tests.support.shared import shared_path

BUSY = 'failed to write \\"0-1,4-7\\": write /sys/fs/cgroup/cpuset/a/cpuset.cpus: device or resource busy'
DENIED = 'failed to write \\"0-7\\": write /sys/fs/cgroup/cpuset/a/cpuset.cpus: permission denied'
WORDINGS = [
    ("settings-refused", "number into Go struct field KubeletConfiguration.reservedSystemCPUs of type"),
    (
        "settings-refused",
        "failed to load kubelet config file: struct field KubeletConfiguration.kubeReserved",
    ),
    ("settings-refused", 'failed to run Kubelet: failed to parse quantity "1core" for "cpu" resource'),
    ("stale-checkpoint", "failed to update container a: Requested CPUs are not available - requested 8"),
    ("pod-refused", "message: 'Pod was rejected: Allocate failed due to not enough cpus available to"),
    ("pod-refused", "UnexpectedAdmissionError pod/a Allocate failed due to not enou>"),
    ("child-cgroup-blocks-update", BUSY),
    ("child-cgroup-blocks-update", "writing file `cpuset.cpus`: Device or resource busy"),
    ("root-cpuset-ignored", DENIED),
    ("root-cpuset-ignored", "write cpuset.cpus:\N{NO-BREAK SPACE}permission denied"),
    ("system-cgroup", '"Failed to ensure state" containerName="/system" err="no such file"'),
    ("system-cgroup", '{"msg":"Failed to ensure state","v":0,"containerName":"/system","err":"no"}'),
    ("missing-controller", "the requested cgroup controller `cpuset` is not available"),
    ("settings-refused", "static policy options full-pcpus-only and other can not be used at the same time"),
    ("settings-refused", 'unknown Topology Manager Policy option: "prefer-closest"'),
    ("settings-refused", 'topology manager policy alpha-level options not enabled, but option "a" provided'),
    ("settings-refused", "single-numa-node policy is incompatible with CPUManager align-by-socket policy"),
    ("settings-refused", "Align by socket is not compatible with hardware where number of sockets are more"),
    ("settings-refused", "invalid configuration: can't use reservedSystemCPUs (--reserved-cpus) with"),
    ("settings-refused", "None policy: received unsupported options=map[align-by-socket:true]"),
    ("reserved-cgroup", 'failed to enforce Kube Reserved Cgroup Limits on "/kube"'),
    (
        "no-allocatable-cpu",
        'invalid Node Allocatable configuration. Resource \\"cpu\\" has a reservation of 9',
    ),
    ("stale-checkpoint", 'configured policy "none" differs from state checkpoint policy "static"'),
    ("stale-checkpoint", "Static policy invalid state, please drain node and remove policy state file"),
    ("empty-shared-pool", '"Static policy invalid state" err="default cpuset cannot be empty"'),
    ("stale-checkpoint", 'current set of available CPUs "0-6" doesn\'t match with CPUs in state "0-7"'),
    ("stale-checkpoint", 'not all reserved cpus: "0,2" are present in defaultCpuSet: "0-1,4-7"'),
    (
        "stale-checkpoint",
        "could not restore state from checkpoint: corrupt, delete the CPU manager checkpoint",
    ),
    (
        "driver-mismatch",
        'kubelet cgroup driver: "systemd" is different from docker cgroup driver: "cgroupfs"',
    ),
    ("driver-mismatch", 'expected cgroupsPath to be of format \\"slice:prefix:name\\" for systemd cgroups'),
    ("missing-controller", 'cgroup [\\"kubepods\\"] has some missing controllers: cpuset'),
    ("settings-refused", "the static policy requires systemreserved.cpu + kubereserved.cpu to be greater"),
    ("unknown-setting", 'strict decoding error: unknown field \\"reservedCpus\\"'),
    ("pod-refused", "SMT Alignment Error: requested 3 cpus not multiple cpus per core = 2"),
    ("pod-refused", "db 0/1 SMTAlignmentError 0 2m"),
    ("pod-refused", "db 0/1 OutOfcpu 0 2m"),
    ("pod-refused", "db 0/1 UnexpectedAdmissionError 0 2m"),
    ("pod-refused", "Pod was rejected: Node didn't have enough resource: cpu, requested: 4000, used: 6000"),
    ("pod-refused", "Allocate failed due to not enough cpus available to satisfy request: requested=4"),
    ("pod-refused", "Resources cannot be allocated with Topology locality"),
    ("resize-refused", "Resize is infeasible for Guaranteed Pods alongside CPU Manager static policy"),
    ("resize-refused", "Node didn't have enough capacity: cpu, requested: 9000, capacity: 7000"),
    ("resize-refused", "ResizeDeferred kubelet Node didn't have enough resource: cpu, requested: 4000"),
    ("guest-cpuset", "Could not run process: write /cpuset/cpuset.cpus: numerical result out of range"),
    ("empty-cpuset", "writing file `cpuset.cpus`: No space left on device"),
    ("empty-cpuset", "write /sys/fs/cgroup/cpuset/kubepods/tasks: no space left on device"),
    ("missing-controller", 'invalid configuration: cgroup-root ["pods"] doesn\'t exist'),
    ("missing-controller", 'cgroup ["kubepods"] has some missing paths: /sys/fs/cgroup/hugetlb/kubepods'),
    ("missing-controller", 'Failed to find memory cgroup, you may need to add "cgroup_memory=1"'),
    ("missing-controller", "Unable to find cpuset cgroup in mounts"),
    ("missing-controller", "failed to run Kubelet: mountpoint for cpu not found"),
    ("missing-controller", 'unified resource "cpu.idle" can\'t be set: controller "cpu" not available'),
    ("missing-controller", 'level=error msg="failed to enable controllers ([cpuset cpu io])"'),
    ("missing-controller", "Disabling CPU quotas due to missing cpu controller or cpu.cfs_period_us"),
    (
        "missing-controller",
        "error setting cgroup config for procHooks process: openat2 /a/cpu.max: no such file",
    ),
    ("driver-mismatch", "cri-o configured with systemd cgroup manager, but did not receive slice as parent"),
    ("settings-refused", 'failed to run Kubelet: unknown policy: "Static"'),
    ("settings-refused", '"Failed to initialize cpu manager" err="new sta>'),
    ("settings-refused", 'new static policy error: bad value for option "full-pcpus-only"'),
    ("settings-refused", "unknown flag: --reserved-system-cpus"),
    ("settings-refused", 'invalid argument "a" for "--topology-manager-policy-options" flag'),
    ("settings-refused", "unrecognized feature gate: CPUManager"),
    ("settings-refused", "invalid configuration: cpuCFSQuotaPeriod (--cpu-cfs-quota-period) 5s must be"),
    ("settings-refused", "reserved-cpus: 0-9 is not a subset of online-cpus: 0-7"),
    ("settings-refused", "unsupported on machines with more than 8 NUMA Nodes"),
    ("stale-checkpoint", '"Failed to start ContainerManager" err="start cpu manager error: could no>'),
    ("stale-checkpoint", 'cpu_manager.go:224] "Could not initialize checkpoint mana>'),
    ("stale-checkpoint", 'container: app cpuset: "1" overlaps with default cpuset "0-7"'),
]
UNRELATED = [
    '"SyncLoop ADD" pods=["default/outofcpu-alerter", "default/smtalignmenterror"]',
    'kubelet_admission_rejections_total{reason="OutOfcpu"} 0',
    "failed to load kubelet config file: Go struct field KubeletConfiguration.maxPods of type int32",
    "UnexpectedAdmissionError no set of running pods found to reclaim resources: [(res: memory, q: 1), ]",
    "write /sys/fs/cgroup/devices/kubepods/a/devices.allow: invalid argument",
    "unlinkat /sys/fs/cgroup/cpuset/kubepods/a: device or resource busy",
    "open /sys/fs/cgroup/cpuset/cpuset.cpus: permission denied",
    "openat2 /sys/fs/cgroup/kubepods/cpuset.cpus: permission denied",
    "no set of running pods found to reclaim resources: [(res: memory, q: 150), ]",
    "could not restore state from checkpoint: corrupt, delete the memory manager checkpoint file",
    '"Failed to ensure state" containerName="/system.slice/docker.service" err="failed to apply oom score"',
    'strict decoding error: unknown field "clusterDns"',
    '"Static policy initialized" defaultCPUSet="0-7"',
    '"Topology Affinity" pod="default/db" containerName="app" affinity={"NUMANodeAffinity":1}',
    "mkdir /sys/fs/cgroup/memory/kubepods/a: no space left on device",
    'Resize is infeasible for Guaranteed Pods alongside Memory Manager policy "Static"',
    "db 0/1 OutOfmemory 0 2m",
    'level=debug msg="failed to enable controllers ([cpuset cpu io])"',
    'FLAG: --cpu-manager-policy="static"',
    "Reason: UnexpectedAdmissionError",
    "Message: Pod was rejected: Allocate failed due to requested number of devices unavailable for a.io/gpu",
]


def ids(report):
    return [finding["id"] for finding in report["findings"]]


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (0, "child-cgroup-blocks-update"),
        (1, "system-cgroup"),
        (3, "root-cpuset-ignored"),
        (4, "no-allocatable-cpu"),
    ],
)
def test_each_founding_report_leads_to_its_cause(number, cause):
    (report,) = shared_path("seeds").glob(f"{number:03}_*")
    assert ids(doctor("--log", report)) == [cause]


@pytest.mark.parametrize(("cause", "line"), WORDINGS)
def test_a_wording_is_known_as_plain_text_and_inside_json(cause, line):
    assert ids(doctor("--log", "-", stdin=line)) == [cause]
    assert ids(doctor("--log", "-", stdin=json.dumps({"MESSAGE": line}, ensure_ascii=False))) == [cause]


def test_every_pattern_has_a_wording_here():
    assert {pattern.cause for pattern in PATTERNS} <= {"log-cut", *(cause for cause, _ in WORDINGS)}


def test_unrelated_errors_give_nothing_and_the_node_is_not_read():
    assert doctor("--log", "-", stdin="\n".join(UNRELATED)) == {"findings": [], "skipped": []}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_repeated_error_is_one_finding_with_its_count(encoding):
    log = "\r\n".join(["x" * 3 * MAX_LINE_LENGTH, *[BUSY] * 500])
    (finding,) = doctor("--log", "-", stdin=log.encode(encoding))["findings"]
    assert finding["evidence"][0].startswith('log line 2: failed to write "0-1,4-7"')
    assert finding["evidence"][1] == "500 lines show this; the last is line 501"


def test_beside_a_node_the_log_adds_evidence_to_the_nodes_finding(tmp_path):
    report = doctor(
        "--machine", narrow_root_node(1).save(tmp_path), "--log", "-", stdin=DENIED.encode() + b"\xff"
    )
    (finding,) = (finding for finding in report["findings"] if finding["id"] == "root-cpuset-ignored")
    assert "permission denied" in finding["evidence"][-1] and "0-5,20-21" in finding["remedy"]


@pytest.mark.parametrize(("packer", "remedy"), [(gzip, " zcat"), (lzma, "xzcat"), (bz2, "bzcat")])
def test_a_compressed_log_is_refused_rather_than_found_clean(packer, remedy):
    result = CliRunner().invoke(cpuwarden, ["doctor", "--log", "-"], input=packer.compress(BUSY.encode()))
    assert result.exit_code == 2 and remedy in result.stderr


@pytest.mark.parametrize(("log", "warned"), [("", True), ("-- No entries --\n", True), ("started\n", False)])
def test_an_empty_log_is_not_taken_for_a_clean_one(log, warned):
    result = CliRunner().invoke(cpuwarden, ["doctor", "--log", "-"], input=log)
    assert (result.exit_code, "the log is empty" in result.stderr) == (0, warned)
    assert ("shows no known CPU fault" in result.stderr) != warned


def test_the_colours_of_grep_hide_nothing():
    line = BUSY.replace("cpuset", "\x1b[01;31m\x1b[Kcpuset\x1b[m\x1b[K").replace("busy", "\x1b[31mbusy")
    assert ids(doctor("--log", "-", stdin=line)) == ["child-cgroup-blocks-update"]


def test_damaged_lines_still_give_one_finding_for_each_cause():
    lines = [copy for _, line in WORDINGS for copy in damaged(line, 100)]
    assert sorted(finding.id for finding in explain_blocks(f"{line}\n" for line in lines)) == sorted(
        {cause for cause, _ in WORDINGS}
    )


LOGS = Path(__file__).parent / "logs"
REPORTS = {
    "checkpoint-cut-by-pager": ("stale-checkpoint", "agent --prepare"),
    "cpuacct-not-mounted": ("missing-controller", "missing or not delegated"),
    "cpuset-procs-enospc": ("empty-cpuset", "cgroup.procs: no space left"),
    "get-pods-topology-old": ("pod-refused", "memory"),
    "get-pods-topology": ("pod-refused", "memory"),
    "k3s-no-cpu-controller": ("missing-controller", "missing or not delegated"),
    "kata-eacces": ("guest-cpuset", "Kata"),
    "kubepods-missing-k3s": ("missing-controller", "kubepods or its cgroupRoot"),
    "no-reservation-panic": ("settings-refused", "reservedSystemCPUs"),
    "no-reservation": ("settings-refused", "reservedSystemCPUs"),
    "podman-not-delegated": ("missing-controller", "missing or not delegated"),
    "resize-infeasible": ("resize-refused", "static policy refuses in-place resizes"),
    "systemd-empty-cpuset": ("empty-cpuset", "Failed to set 'cpuset.cpus'"),
    "topology-error-from-gpus": ("pod-refused", "devices"),
    "topology-error-from-memory": ("pod-refused", "memory"),
    "unknown-cpu-flag": ("settings-refused", "--cpu-manager"),
}


@pytest.mark.parametrize("name", REPORTS)
def test_a_log_from_a_public_report_leads_to_its_one_cause(name):
    (finding,) = doctor("--log", LOGS / f"{name}.log")["findings"]
    assert finding["id"] == REPORTS[name][0]
    assert REPORTS[name][1] in json.dumps(finding)


def test_a_cut_line_is_reported_only_if_nothing_else_gives_the_cause():
    cut = '"Failed to start ContainerManager" err="st>\n'
    assert ids(doctor("--log", "-", stdin=cut)) == ["log-cut"]
    assert ids(doctor("--log", "-", stdin=cut + DENIED)) == ["root-cpuset-ignored"]


def test_different_reasons_for_refusing_pods_are_all_told():
    log = "a UnexpectedAdmissionError\nb SMTAlignmentError\nc TopologyAffinityError"
    (finding,) = doctor("--log", "-", stdin=log)["findings"]
    assert "full-pcpus-only" in finding["message"] and "NUMA" in finding["message"]
    assert finding["evidence"] == ["log line 2: b SMTAlignmentError", "log line 3: c TopologyAffinityError"]


def test_a_long_log_is_read_in_little_memory_and_no_line_is_lost_between_blocks(tmp_path):
    (tmp_path / "log").write_text("x" * 8 * 2**20 + f"\n{BUSY}" + f"\nsound {'é' * 999}\n{BUSY}" * 999)
    tracemalloc.start()
    (finding,) = explain_log(str(tmp_path / "log"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert finding.evidence[1] == "1000 lines show this; the last is line 2000"
    assert peak < 5 * 2**20


def test_progress_is_shown_on_a_terminal():
    screen, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "cpuwarden",
        "doctor",
        "-o",
        "json",
        "--log",
        LOGS / "no-reservation.log",
    ]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    )
    shown = os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert b"reading the log" in shown
    assert ids(json.loads(done.stdout)) == ["settings-refused"]
