"""Whether the kubelet, the runtime and cpuwarden are set up to work together."""

import re
from collections.abc import Iterator

from cpuwarden.core.errors import InputError
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.core.stock_kubelet import check_settings
from cpuwarden.doctor.configs import quoted
from cpuwarden.doctor.facts import OTHER_MANAGERS, Runtime, Source, UnknownError
from cpuwarden.doctor.findings import Cause, Finding, Severity
from cpuwarden.doctor.remedies import SAME_DRIVER, misspelt_setting, remove_checkpoint
from cpuwarden.doctor.snapshot import Snapshot

# What a cgroupfs runtime makes of a systemd kubelet's `slice:prefix:id`.
_UNEXPANDED_SLICE = re.compile(r"\.slice:[\w-]+:")


def settings_refused(node: Snapshot) -> Iterator[Finding]:
    if node.facts.kubelet_problem:
        objections = [node.facts.kubelet_problem]
    else:
        objections = list(node.kubelet_config.objections)
        try:
            check_settings(node.topology, node.kubelet)
        except InputError as error:
            objections.append(str(error))
    if objections:
        # A kubelet that runs may be a later one, which accepts more.
        severity = Severity.WARNING if node.is_running("kubelet") else Severity.ERROR
        message = "Kubelet 1.34 does not start with these settings."
        remedy = "Change each as the evidence says, before the kubelet next starts."
        yield Finding(Cause.SETTINGS_REFUSED, severity, message, objections, remedy)


def unknown_setting(node: Snapshot) -> Iterator[Finding]:
    for lookalike in node.config.lookalikes:
        yield misspelt_setting(lookalike, f"it is in {lookalike.source}")


def driver_mismatch(node: Snapshot) -> Iterator[Finding]:
    driver, setting = node.names.driver, quoted(node.kubelet_config, "cgroupDriver")
    if driver is CgroupDriver.SYSTEMD and node.facts.systemd is False and not _kubepods_exists(node):
        message = "The kubelet is set to the systemd driver on a host that does not run systemd."
        yield Finding(Cause.DRIVER_MISMATCH, Severity.ERROR, message, [setting], SAME_DRIVER)
        return
    strays = sorted(
        {each.cgroup for each in node.facts.processes or () if _UNEXPANDED_SLICE.search(each.cgroup)}
    )
    runtime = node.runtime
    if runtime.driver is driver and not strays:
        return
    pods = node.facts.cgroups.pods if node.facts.cgroups else []
    effects = [f"{pod.cgroup} lacks the cpuset controller" for pod in pods if not pod.has_cpuset]
    effects += [f"a container is outside its pod, in {cgroup}" for cgroup in strays]
    yield Finding(
        Cause.DRIVER_MISMATCH,
        Severity.ERROR,
        f"The kubelet uses the {driver} cgroup driver and {runtime.name}'s containers do not, so they fail "
        "to start, are killed, or run outside their pods' cgroups.",
        [f"kubelet: {setting}", _driver_setting(runtime), *effects],
        SAME_DRIVER,
    )


def two_managers(node: Snapshot) -> Iterator[Finding]:
    if node.kubelet_pins and node.facts.warden and node.facts.kubelet:
        state = node.facts.warden.state
        fenced = bool(state and state.pods)
        yield Finding(
            Cause.TWO_MANAGERS,
            Severity.ERROR if fenced else Severity.WARNING,
            "The kubelet's static policy and cpuwarden are both on this node. cpuwarden stands by"
            + (
                ", but its fences may still narrow the kubelet's grants."
                if fenced
                else " and enforces nothing."
            ),
            [quoted(node.kubelet_config, "cpuManagerPolicy")],
            "To stay with the kubelet, stop the agent and run `cpuwarden release`. To hand over to "
            "cpuwarden, set cpuManagerPolicy: none in the kubelet, remove any cpuManagerPolicyOptions, "
            "and then:\n" + remove_checkpoint(node.checkpoint_path),
        )
    node.require(Source.WARDEN)
    if not node.kubelet_pins and node.facts.warden is None:
        return
    others = [each for each in node.processes if each.name in OTHER_MANAGERS]
    if others:
        manager = "the kubelet's static policy" if node.kubelet_pins else "cpuwarden"
        yield Finding(
            Cause.TWO_MANAGERS,
            Severity.ERROR,
            f"Both {manager} and {OTHER_MANAGERS[others[0].name]} write containers' cpusets.",
            [f"process {each.pid} is {each.name}" for each in others],
            "Keep one of them on this node.",
        )


def manager_down(node: Snapshot) -> Iterator[Finding]:
    node.require(Source.WARDEN)
    warden = node.facts.warden
    if warden and warden.state and warden.state.pods and not warden.running and node.processes:
        yield Finding(
            Cause.MANAGER_DOWN,
            Severity.WARNING,
            "cpuwarden has granted CPUs and is not running. They stay pinned, but new pods get none.",
            [f"{pod.name} holds CPUs" for pod in warden.state.pods.values()],
            "Start it again, or undo what it set with `cpuwarden release`.",
        )


def nri_disabled(node: Snapshot) -> Iterator[Finding]:
    if node.facts.kubelet is None and node.facts.warden:
        return
    runtime = node.runtime
    if runtime.nri is None:
        raise UnknownError("this user may not look for the NRI socket; run as root")
    if runtime.nri:
        return
    setting = (
        '[plugins."io.containerd.nri.v1.nri"]\ndisable = false'
        if runtime.name == "containerd"
        else "[crio.nri]\nenable_nri = true"
    )
    yield Finding(
        Cause.NRI_DISABLED,
        Severity.WARNING if node.facts.warden else Severity.INFO,
        f"NRI is off in {runtime.name}. Without it cpuwarden's agent pins a container only after it has "
        "started.",
        [f"{runtime.config_path} does not switch it on"],
        f"For the agent, put this in {runtime.config_path} and restart {runtime.name}:\n{setting}",
    )


def _kubepods_exists(node: Snapshot) -> bool:
    return node.facts.cgroups is not None and node.names.kubepods in node.facts.cgroups.kubepods


def _driver_setting(runtime: Runtime) -> str:
    if runtime.name == "containerd":
        setting = f"SystemdCgroup = {str(runtime.driver is CgroupDriver.SYSTEMD).lower()}"
    else:
        setting = f'cgroup_manager = "{runtime.driver}"'
    return f"{runtime.name}: {setting}, the {runtime.driver} driver ({runtime.config_path})"
