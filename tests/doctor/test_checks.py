"""Each check on a node that has its fault, and on one that is nearly the same and does not."""

import json
import tempfile
from pathlib import Path

import pytest
import yaml

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.doctor.checks import CHECKS
from cpuwarden.doctor.findings import Cause
from cpuwarden.doctor.log_patterns import PATTERNS
from cpuwarden.doctor.warden import agents_host_root
from cpuwarden.linux.filetree import FolderTree
from tests.support.dumps import CPU, with_offline
from tests.support.nodes import (
    CHECKPOINT,
    CONTAINERD_CONFIG,
    STRICT,
    Node,
    busy_node,
    doctor,
    managed_node,
    narrow_root_node,
)


@pytest.fixture
def findings(tmp_path):
    def of(node, cause=None):
        report = doctor("--machine", node.save(Path(tempfile.mkdtemp(dir=tmp_path))))
        assert cause not in [skipped["id"] for skipped in report["skipped"]]
        return [finding for finding in report["findings"] if cause in (None, finding["id"])]

    return of


def only(found, severity):
    """All the text of the one finding."""
    (finding,) = found
    assert finding["severity"] == severity
    return "\n".join([finding["message"], *finding["evidence"], finding["remedy"]])


def settings_in(finding):
    return yaml.safe_load(finding["remedy"].partition("\n")[2])


@pytest.mark.parametrize(
    "node",
    [busy_node(), busy_node(version=1), busy_node(version=1, systemd=False), managed_node()],
    ids=["v2", "v1", "v1-cgroupfs", "agent"],
)
def test_a_sound_node_passes_every_check(node, tmp_path):
    assert doctor("--machine", node.save(tmp_path)) == {"findings": [], "skipped": []}


def test_every_cause_has_a_check_or_shows_in_logs_or_is_measured():
    assert set(Cause) == {*CHECKS, *(pattern.cause for pattern in PATTERNS), Cause.CPU_TIME_TAKEN}


@pytest.mark.parametrize(("version", "effect"), [(1, "permission denied"), (2, "silently")])
def test_a_narrow_root_is_found_and_its_remedy_cures_it(findings, version, effect):
    node = narrow_root_node(version)
    found = findings(node, "root-cpuset-ignored")
    assert "hands out CPUs 2-5" in only(found, "error") and effect in only(found, "error")
    remedy = settings_in(found[0])
    assert (remedy["reservedSystemCPUs"], remedy["cpuManagerPolicyOptions"]) == ("0-5,20-21", STRICT)

    node.configure(**remedy)
    assert {finding["id"] for finding in findings(node)} == {"root-cpuset-ignored", "stale-checkpoint"}
    node.checkpoint("6-19,22-39")
    assert findings(node) == []


def test_the_remedy_keeps_options_and_a_reservation_by_quantity_and_names_what_must_go(findings):
    options = {"full-pcpus-only": "true"}
    node = narrow_root_node(
        2,
        reservedSystemCPUs=None,
        kubeReserved={"cpu": "2"},
        kubeReservedCgroup="/kube",
        cpuManagerPolicyOptions=options,
    )
    (finding,) = findings(node, "root-cpuset-ignored")
    assert settings_in(finding)["reservedSystemCPUs"] == "0,2-5,20"
    assert settings_in(finding)["cpuManagerPolicyOptions"] == options | STRICT
    assert "# kubeReservedCgroup: the kubelet refuses" in finding["remedy"]


def test_a_root_with_only_reserved_cpus_has_no_stock_remedy(findings):
    node = Node(cgroupRoot="/pods")
    node.cgroup("/pods.slice", "0")
    text = only(findings(node, "root-cpuset-ignored"), "error")
    assert "No settings make a stock kubelet safe" in text and "guard mode" in text


@pytest.mark.parametrize(("version", "severity"), [(1, "error"), (2, "warning")])
def test_the_none_policy_writes_too_much_to_kubepods_unless_the_agent_is_there(findings, version, severity):
    node = narrow_root_node(version, cpuManagerPolicy="none")
    assert "writes CPUs 0-39 to /pods.slice/" in only(findings(node, "root-cpuset-ignored"), severity)
    node.agent()
    assert not findings(node, "root-cpuset-ignored")


def test_kubepods_that_lost_a_cpu_to_hotplug_is_reported(findings):
    node = Node(version=1)
    node.cgroup("/kubepods.slice", "0-6")
    assert "CPUs 7, which /kubepods.slice does not have" in only(findings(node), "error")


@pytest.mark.parametrize(
    ("version", "child", "severity"),
    [(1, "0-7", "error"), (1, "4-5", "warning"), (1, "0", None), (2, "0-7", None)],
)
def test_a_child_cgroup_blocks_only_on_v1_and_only_with_grantable_cpus(findings, version, child, severity):
    node = busy_node(version=version)
    proxy = node.pod("proxy", "0-7" if severity == "error" else "0,3-7")
    node.cgroup(f"{proxy}/kube-proxy", child)
    found = findings(node, "child-cgroup-blocks-update")
    assert (
        f"default/proxy/app has the child cgroup {proxy}/kube-proxy" in only(found, severity)
        if severity
        else not found
    )


def test_the_system_cgroup_must_exist_without_systemd_and_not_be_set_with_it(findings):
    fields = {"systemCgroups": "/system", "cgroupRoot": "/"}
    assert "remove systemCgroups" in only(findings(Node(**fields)), "warning")
    node = Node(version=1, systemd=False, **fields)
    assert "/system is missing" in only(findings(node, "system-cgroup"), "error")
    node.cgroup("/system", "0-7")
    assert not findings(node)


def test_a_reserved_cgroup_is_taken_as_given_and_needs_only_cpu_and_memory(findings):
    path = "/system.slice/kubelet.service"
    node = Node(
        version=1,
        reservedSystemCPUs=None,
        kubeReserved={"cpu": "1"},
        kubeReservedCgroup=path,
        enforceNodeAllocatable=["pods", "kube-reserved"],
    )
    node.files[f"{node.folder(path, 'cpu')}/"] = ""
    assert "does not exist under: memory\n" in only(findings(node, "reserved-cgroup"), "error")
    node.files[f"{node.folder(path, 'memory')}/"] = ""
    assert findings(node) == []


def test_reserving_the_one_online_cpu_leaves_nothing_allocatable(findings):
    node = Node("cores=1,threads=2")
    node.files = with_offline(node.files, "1")
    assert "online CPUs: 0; offline: 1" in only(findings(node, "no-allocatable-cpu"), "error")
    node.configure(reservedSystemCPUs=None, kubeReserved={"cpu": "100m"})
    assert not findings(node, "no-allocatable-cpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cpuManagerPolicy": "none"}, "written under the 'static' policy"),
        ({"reservedSystemCPUs": "0-1"}, "reserved CPUs 1 are missing"),
        ({"cpuManagerPolicyOptions": STRICT}, "strict-cpu-reservation forbids"),
    ],
)
def test_changed_settings_make_the_checkpoint_stale(findings, change, cause):
    node = busy_node()
    node.configure(**change)
    text = only(findings(node), "error")
    assert cause in text and f"rm {CHECKPOINT}" in text


def test_a_stale_checkpoint_is_no_error_once_the_shipped_drop_in_is_installed(findings):
    node = busy_node()
    node.configure(reservedSystemCPUs="0-1")
    name = "systemd/kubelet.service.d/90-cpuwarden.conf"
    installed = "/etc/systemd/system/kubelet.service.d/90-cpuwarden.conf"
    node.files[installed] = (Path(__file__).parents[2] / "deploy" / name).read_text()
    assert "will repair its state file" in only(findings(node), "info")


def test_a_checkpoint_of_an_unknown_format_is_not_called_damaged(tmp_path):
    node = busy_node()
    node.files[CHECKPOINT] = '{"policyName":"static","claims":{}}'
    report = doctor("--machine", node.save(tmp_path))
    assert report["findings"] == []
    assert (
        "format that is not known"
        in {each["id"]: each["reason"] for each in report["skipped"]}["stale-checkpoint"]
    )


def test_a_runtimes_settings_that_are_outside_this_container_are_not_taken_for_defaults(findings):
    node = managed_node()
    node.files[f"/proc/100/root{CONTAINERD_CONFIG}"] = node.files.pop(CONTAINERD_CONFIG)
    assert findings(node) == []


@pytest.mark.parametrize(("own_mounts", "host_root"), [("pod", "/host"), ("host", None), ("other pod", None)])
def test_in_the_agents_container_the_node_is_read_from_its_host_root(tmp_path, own_mounts, host_root):
    node = Node()
    agent = node.process("cpuwarden", argv=["cpuwarden", "agent", "--host-root=/host"])
    for process, mounts in {1: "host", agent: "pod", "self": own_mounts}.items():
        node.files[f"/proc/{process}/mountinfo"] = mounts
    assert agents_host_root(FolderTree(node.save(tmp_path))) == host_root


def test_a_reservation_that_grows_onto_a_free_cpu_is_accepted(findings):
    node = busy_node()
    node.configure(reservedSystemCPUs="0,7")
    assert not findings(node)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda text: text[:20], "damaged"), (lambda text: text.replace("3-7", "3-6"), "checksum")],
)
def test_a_damaged_checkpoint_is_stale(findings, damage, cause):
    node = busy_node()
    node.files[CHECKPOINT] = damage(node.files[CHECKPOINT])
    assert cause in only(findings(node, "stale-checkpoint"), "error")


def test_a_cpu_that_goes_offline_or_will_return_at_a_reboot_makes_the_checkpoint_stale(findings):
    node = Node()
    node.files = with_offline(node.files, "7") | {"/proc/cmdline": "ro quiet"}
    assert "the machine offers 0-6" in only(findings(node, "stale-checkpoint"), "error")
    node.checkpoint("0-6")
    assert "reboot brings CPUs 7 back" in only(findings(node, "stale-checkpoint"), "warning")
    node.files["/proc/cmdline"] += " maxcpus=7"
    assert not findings(node)


@pytest.mark.parametrize(
    ("shape", "offline", "policy", "uneven"),
    [
        ("cores=4,threads=2", "7", "static", "cores with 1 online thread(s): CPUs 3"),
        ("cores=4,threads=2", "4-7", "static", None),
        ("cores=4,threads=2", "7", "none", None),
    ],
)
def test_uneven_cores_matter_to_the_static_policy(findings, shape, offline, policy, uneven):
    node = Node(shape, cpuManagerPolicy=policy)
    node.files = with_offline(node.files, offline)
    found = findings(node, "uneven-cores")
    assert uneven in only(found, "error") if uneven else not found


def test_sockets_of_unequal_size_are_a_warning(findings):
    node = Node("sockets=2,cores=4")
    assert not findings(node)
    node.files = with_offline(node.files, "7")
    assert "sockets with 3 online thread(s): CPUs 4-6" in only(findings(node, "uneven-sockets"), "warning")


@pytest.mark.parametrize("named", [True, False])
def test_a_grant_outside_the_root_on_v2_lands_on_other_pods_cpus(findings, named):
    node = narrow_root_node(2)
    node.pod("lost", "0-1,6-39", granted="2-3")
    node.pod("db", "6,26", granted="6,26")
    node.checkpoint("0-1,4-5,7-25,27-39")
    if not named:
        node.files = {path: text for path, text in node.files.items() if not path.startswith("/var/log")}
    assert "lost/app was granted 2-3 and runs on 0-1,6-39" in only(
        findings(node, "grant-not-enforced"), "error"
    )
    assert "lost/app may run on 6,26 of " in only(findings(node, "exclusive-cpu-shared"), "error")


def test_the_sandbox_of_a_container_that_never_started_is_not_taken_for_it(findings):
    node = Node(version=1)
    node.pod("db", "0-7", granted="1-2")
    node.cgroup(node.cgroup_of["db"], "0-7")
    node.checkpoint("0,3-7")
    node.files = {path: text for path, text in node.files.items() if not path.startswith("/var/log")}
    node.files["/var/log/containers/"] = ""
    assert not findings(node)


def test_only_a_mixed_container_may_run_on_more_than_its_grant(findings):
    node = managed_node()
    node.cgroup(node.cgroup_of["db"], "0-7")
    assert "cpuwarden status" in only(findings(node, "grant-not-enforced"), "error")
    node.agent(mixed=["app"])
    assert not findings(node, "grant-not-enforced")


def test_pause_processes_on_exclusive_cpus_are_no_error(findings):
    node = busy_node()
    node.pod("idle", "0,3-7", pause_on="0-7")
    assert "the pause process of default/idle may run on 1-2" in only(findings(node), "info")


def test_host_processes_on_exclusive_cpus_are_named_and_kernel_threads_are_not(findings):
    node = managed_node()
    node.process("kthreadd", "/", "0-7", pid=2, parent=0)
    node.process("ksoftirqd/1", "/", "1", parent=2)
    node.process("chronyd", "/user.slice", "0,3")
    assert not findings(node)
    node.process("sshd", "/user.slice", "0-7")
    node.process("sshd", "/user.slice", "0-7")
    (finding,) = findings(node, "exclusive-cpu-shared")
    assert finding["evidence"] == ["sshd (2 processes) in /user.slice may run on 1-2"]
    assert finding["severity"] == "warning" and "Set isolateHost" in finding["remedy"]


def test_a_setting_that_is_on_is_not_advised(findings):
    node = managed_node(isolateHost=True)
    node.process("kubelet", "/runtime.slice", "0-7")
    (finding,) = findings(node, "exclusive-cpu-shared")
    assert "Set isolateHost" not in finding["remedy"] and "cpuwarden status" in finding["remedy"]


@pytest.mark.parametrize(("isolate", "severity"), [(False, "warning"), (True, "info")])
def test_interrupts_on_exclusive_cpus_are_named(findings, isolate, severity):
    node = managed_node(isolateIRQs=isolate)
    node.files |= {
        "/proc/irq/8/smp_affinity_list": "0",
        "/proc/irq/24/smp_affinity": "0c",
        "/proc/irq/24/eth0/": "",
    }
    text = only(findings(node, "exclusive-cpu-shared"), severity)
    assert "IRQ 24 (eth0) may run on 2\n" in text and "IRQ 8" not in text


@pytest.mark.parametrize("version", [1, 2])
def test_a_quota_matters_only_on_a_pinned_container_or_its_pod(findings, version):
    node = busy_node(version=version)
    node.quota(node.pod("batch", "0,3-7"), 50_000, throttled=400)
    assert not findings(node)
    node.quota(node.cgroup_of["db"].rpartition("/")[0], 200_000, throttled=17)
    text = only(findings(node, "pinned-throttled"), "warning")
    assert "the pod of default/db/app may use 200000" in text and "in 17 periods" in text
    assert "kubelet 1.33" in text and "crun" not in text


def test_a_quota_of_one_percent_is_put_down_to_crun(findings):
    node = busy_node(version=2)
    node.quota(node.cgroup_of["db"], 1000, throttled=17)
    text = only(findings(node, "pinned-throttled"), "warning")
    assert "crun 1.22" in text and "kubelet 1.33" not in text


@pytest.mark.parametrize(("granted", "shared"), [("1-7", ""), ("1-6", "7")])
def test_strict_reservation_can_empty_the_shared_pool(findings, granted, shared):
    node = Node(cpuManagerPolicyOptions=STRICT)
    node.pod("big", granted, granted=granted)
    node.checkpoint(shared)
    assert bool(findings(node, "empty-shared-pool")) == (not shared)


def test_isolated_cpus_in_the_pool_are_found_until_they_are_strictly_reserved(findings):
    node = Node()
    node.files[f"{CPU}/isolated"] = "6-7"
    found = findings(node, "isolcpus-in-pool")
    assert "isolated CPUs 6-7" in only(found, "warning")
    node.configure(**settings_in(found[0]))
    node.checkpoint("1-5")
    assert findings(node) == []


@pytest.mark.parametrize(("isolated", "granted"), [("2-7", None), ("2-7", "2-3"), ("4-7", "4-5")])
def test_no_remedy_reserves_every_cpu_or_the_isolated_cpus_of_running_pods(findings, isolated, granted):
    node = Node(reservedSystemCPUs="0-1")
    node.files[f"{CPU}/isolated"] = isolated
    if granted:
        node.pod("dpdk", granted, granted=granted)
        node.checkpoint(str(CpuSet.parse("0-7") - CpuSet.parse(granted)))
    (finding,) = findings(node)
    assert "isolatedCPUs: ordinary" in finding["remedy"] and settings_in(finding) is None

    node.configure(cpuManagerPolicy="none")
    node.agent(isolatedCPUs="ordinary")
    node.grants = {}
    node.checkpoint("")
    assert findings(node) == []


def test_a_driver_mismatch_names_both_settings_and_the_missing_controller(findings):
    node = Node()
    node.containerd(systemd_cgroup=False)
    node.files["/sys/fs/cgroup/kubepods.slice/kubepods-podabc.slice/cpu.max"] = "max 100000"
    node.process("app", "/system.slice/containerd.service/kubepods-podabc.slice:cri-containerd:12ab")
    text = only(findings(node, "driver-mismatch"), "error")
    assert "cgroupDriver: systemd" in text and "SystemdCgroup = false" in text
    assert "kubepods-podabc.slice lacks the cpuset controller" in text and "outside its pod" in text


def test_a_runtime_that_overruled_the_kubelets_driver_is_no_mismatch(findings):
    node = busy_node()
    node.configure(cgroupDriver="cgroupfs")
    assert not findings(node)


def test_containerd_imports_and_version_3_are_followed(findings):
    node = Node()
    node.files[CONTAINERD_CONFIG] = 'version = 3\nimports = ["conf.d/*.toml"]'
    assert [finding["id"] for finding in findings(node)] == ["driver-mismatch"]
    node.files["/etc/containerd/conf.d/cgroup.toml"] = (
        "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\nSystemdCgroup = true"
    )
    assert not findings(node)


def test_containerd_imports_may_nest_and_loop_and_version_4_has_nri_on(findings):
    node = Node()
    node.files[CONTAINERD_CONFIG] = 'version = 4\nimports = ["conf.d/*.toml"]'
    node.files["/etc/containerd/conf.d/more.toml"] = 'imports = ["../config.toml", "/opt/cgroup.toml"]'
    node.files["/opt/cgroup.toml"] = (
        "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\nSystemdCgroup = true"
    )
    assert not findings(node)


def test_doctor_may_be_the_only_process_as_in_a_container(findings):
    node = Node()
    node.files = {path: text for path, text in node.files.items() if not path.startswith("/proc/100/")}
    node.files["/proc/self/status"] = "Pid:\t1"
    assert not findings(node)


def test_crio_drop_ins_are_followed(findings):
    node = Node(containerRuntimeEndpoint="unix:///var/run/crio/crio.sock")
    node.files["/run/nri/nri.sock"] = ""
    assert not findings(node)
    node.files["/etc/crio/crio.conf.d/10.conf"] = '[crio.runtime]\ncgroup_manager = "cgroupfs"'
    assert 'CRI-O: cgroup_manager = "cgroupfs"' in only(findings(node), "error")


def test_only_a_cpuwarden_that_manages_conflicts_with_the_static_policy(findings):
    node = Node()
    node.process("cpuwarden", argv=["cpuwarden", "run", "--help"])
    node.process("cpuwarden", argv=["cpuwarden", "run"], user=1000)
    assert not findings(node)
    node.process("cpuwarden", argv=["cpuwarden", "run", "pods"])
    assert "mode: guard" in only(findings(node, "two-managers"), "warning")

    node = busy_node()
    node.agent(running=False)
    assert "may narrow the kubelet's grants" in only(findings(node, "two-managers"), "error")


def test_another_resource_policy_beside_the_agent_is_an_error(findings):
    node = managed_node()
    node.process("nri-resource-po")
    assert "Both cpuwarden and an NRI resource policy" in only(findings(node, "two-managers"), "error")


def test_an_agent_that_holds_grants_and_is_gone_is_reported(findings):
    assert "default/db holds CPUs" in only(findings(managed_node(running=False), "manager-down"), "warning")


@pytest.mark.parametrize(("make", "severity"), [(busy_node, "info"), (managed_node, "warning")])
def test_nri_that_is_off_matters_most_to_the_agent(findings, make, severity):
    node = make()
    node.containerd(nri=False)
    assert "disable = false" in only(findings(node, "nri-disabled"), severity)


def test_cpus_that_the_agent_may_not_use_must_be_reserved_in_the_kubelet(findings):
    node = Node(cpuManagerPolicy="none")
    node.agent(allowedCPUs="0-5")
    found = findings(node, "allocatable-mismatch")
    assert "7000m of CPU, but pods can use 5000m" in only(found, "warning")
    node.configure(**settings_in(found[0]))
    assert not findings(node)


@pytest.mark.parametrize(
    ("shim", "app", "inherited"), [("0-3", "0-3", True), ("0-7", "0-3", False), ("0-3", "2", False)]
)
def test_an_affinity_is_reported_only_if_it_came_from_the_runtime(findings, shim, app, inherited):
    node = Node()
    node.pod("web", "0-7", affinity=app, parent=node.process("containerd-shim", "/", shim))
    found = findings(node, "inherited-affinity")
    assert bool(found) == inherited
    if inherited:
        text = only(found, "warning")
        assert "cpuset 0-7, and its threads only 0-3, from containerd-shim" in text and "runc 1.3.1" in text


def test_a_workload_that_spread_its_own_threads_is_left_alone(findings):
    node = Node()
    shim = node.process("containerd-shim", "/", "0-3")
    node.pod("web", "0-7", affinity="0-3", parent=shim)
    node.files[f"/proc/{shim + 1}/task/999/status"] = "Cpus_allowed_list:\t6"
    assert not findings(node)


def test_a_misspelt_setting_is_named_with_the_right_one(findings):
    text = only(findings(Node(reservedCpus="0-4", clusterDomain="local"), "unknown-setting"), "warning")
    assert "reservedCpus" in text and "did you mean reservedSystemCPUs?" in text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reservedSystemCPUs": None}, "needs a CPU reservation"),
        ({"reservedSystemCPUs": "0,9"}, "reserved CPUs 9 are not online"),
        ({"topologyManagerPolicy": "strictest"}, "topologyManagerPolicy"),
    ],
)
def test_settings_that_stop_the_kubelet_are_an_error(findings, fields, cause):
    assert cause in only(findings(Node(**fields), "settings-refused"), "error")


def test_the_old_checkpoint_format_is_matched_by_container_id(findings):
    node = busy_node()
    cgroup = node.cgroup_of["db"]
    entries = {cgroup.removesuffix(".scope").rpartition("-")[2]: "1-2"}
    node.files[CHECKPOINT] = json.dumps(
        {"policyName": "static", "defaultCpuSet": "0,3-7", "entries": entries}
    )
    assert not findings(node)
    node.cgroup(cgroup, "1")
    assert "was granted 1-2 and runs on 1" in only(findings(node), "error")


def test_a_reserved_cgroup_may_be_a_slice_without_its_suffix(findings):
    node = Node(
        reservedSystemCPUs=None,
        kubeReserved={"cpu": "1"},
        kubeReservedCgroup="/runtime",
        enforceNodeAllocatable=["pods", "kube-reserved"],
    )
    assert findings(node, "reserved-cgroup")
    node.cgroup("/runtime.slice", "0-7")
    assert not findings(node, "reserved-cgroup")


def test_a_second_containerd_is_not_taken_for_the_kubelets(findings):
    node = Node()
    node.containerd(systemd_cgroup=False)
    assert findings(node, "driver-mismatch")
    node.process("containerd", argv=["containerd", "-c", "/var/lib/rancher/rke2/config.toml"])
    assert not findings(node)
