"""Whether the kubelet, the runtime and cpuwarden can start, and are set up to work together."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cpuwarden.config.checks import RESERVED_CGROUPS
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError
from cpuwarden.core.notices import ConditionId, Mode
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.core.stock_kubelet import check_settings
from cpuwarden.doctor.facts import OTHER_MANAGERS, Runtime, Source, UnknownError, quoted
from cpuwarden.doctor.findings import (
    SAME_DRIVER,
    SYSTEM_CGROUP_MISSING,
    SYSTEM_CGROUP_UNDER_SYSTEMD,
    Cause,
    Finding,
    Severity,
    misspelt_setting,
    repair_checkpoint,
)
from cpuwarden.doctor.snapshot import Snapshot, granted_cpus
from cpuwarden.kubelet.checkpoint import Checkpoint, objection
from cpuwarden.kubelet.discovery import PROGRAMS

# What a cgroupfs runtime makes of a systemd kubelet's `slice:prefix:id`.
_UNEXPANDED_SLICE = re.compile(r"\.slice:[\w-]+:")
_NEEDED_FOR_RESERVATIONS = ("cpu", "memory")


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
        severity = Severity.WARNING if any(map(node.is_running, PROGRAMS)) else Severity.ERROR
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
    state = node.facts.warden.state if node.facts.warden else None
    fenced = bool(state and state.pods and state.tree and state.tree.fenced)
    if node.stock and node.facts.kubelet and (fenced or node.mode is Mode.MANAGE):
        yield Finding(
            Cause.TWO_MANAGERS,
            Severity.ERROR if fenced else Severity.WARNING,
            "The kubelet's static policy and a cpuwarden that does not guard it are both on this node."
            + (" The cpusets that cpuwarden set may narrow the kubelet's grants." if fenced else ""),
            [quoted(node.kubelet_config, "cpuManagerPolicy")],
            "Run a current `cpuwarden agent` with mode: guard, or stop it and run `cpuwarden release`.",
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
            "cpuwarden's agent is not running, so nothing guards the kubelet's grants."
            if node.kubelet_pins
            else "cpuwarden has granted CPUs and is not running. They stay pinned, but new pods get none.",
            [f"{pod.name} holds CPUs" for pod in warden.state.pods.values()],
            "Start it again, or undo what it set with `cpuwarden release`.",
        )


def container_degraded(node: Snapshot) -> Iterator[Finding]:
    if node.status and node.status.containers:
        yield Finding(
            Cause.CONTAINER_DEGRADED,
            Severity.WARNING,
            "Containers run without all the exclusive CPUs that they ask for.",
            [f"{each.pod}/{each.container}: {each.message}" for each in node.status.containers],
            "Put right what the evidence names, or move pods away. cpuwarden then pins them by itself.",
        )


def agent_condition(node: Snapshot) -> Iterator[Finding]:
    status = node.status
    by_id = defaultdict(list)
    for condition in status.conditions if status else ():
        by_id[condition.id].append(condition.message)
    if status and status.containers:
        by_id.pop(ConditionId.CONTAINER_DEGRADED, None)
    for name, messages in by_id.items():
        if name == ConditionId.GRANT_CORRECTED:
            severity = Severity.INFO
            remedy = "None is needed, unless something relies on the pod resources API."
        else:
            severity = Severity.WARNING if status and status.ready else Severity.ERROR
            remedy = "Put right what the evidence names. The condition then clears by itself."
        yield Finding(
            Cause.AGENT_CONDITION, severity, f"cpuwarden reports the condition {name}.", messages, remedy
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


def system_cgroup(node: Snapshot) -> Iterator[Finding]:
    path = node.config.fields.get("systemCgroups")
    if not path:
        return
    evidence = [quoted(node.config, "systemCgroups")]
    systemd = node.facts.systemd
    if systemd or (systemd is None and node.config.fields.get("cgroupDriver") == CgroupDriver.SYSTEMD):
        message = (
            "systemCgroups is set on a systemd host, where systemd alone should place the host's processes."
        )
        yield Finding(Cause.SYSTEM_CGROUP, Severity.WARNING, message, evidence, SYSTEM_CGROUP_UNDER_SYSTEMD)
    elif "cpuset" in (lacking := _lacking(node, str(path))):
        message = f"The system cgroup {path} is missing, so the host's daemons stay in the root cgroup."
        evidence.append(f"it does not exist under: {', '.join(lacking)}")
        yield Finding(Cause.SYSTEM_CGROUP, Severity.ERROR, message, evidence, SYSTEM_CGROUP_MISSING)


def reserved_cgroup(node: Snapshot) -> Iterator[Finding]:
    config = node.kubelet_config
    for setting, reservation in RESERVED_CGROUPS.items():
        path = config.fields.get(setting)
        if not path or reservation not in str(config.fields.get("enforceNodeAllocatable")):
            continue
        if missing := [name for name in _lacking(node, str(path)) if name in _NEEDED_FOR_RESERVATIONS]:
            yield Finding(
                Cause.RESERVED_CGROUP,
                Severity.ERROR,
                f"The kubelet is to enforce {reservation} on {path}, which does not exist. It never makes "
                "it.",
                [quoted(config, setting), f"it does not exist under: {', '.join(missing)}"],
                f"Make the cgroup before the kubelet starts, or take {reservation} out of "
                "enforceNodeAllocatable.",
            )


def _lacking(node: Snapshot, path: str) -> Sequence[str]:
    if path not in node.cgroups.lacking:
        raise UnknownError(f"the capture does not say whether {path} exists")
    return node.cgroups.lacking[path]


def stale_checkpoint(node: Snapshot) -> Iterator[Finding]:
    node.require(Source.CHECKPOINT)
    state_file = node.facts.checkpoint
    if state_file is None:
        return
    online, returning = node.topology.online, node.facts.returning_cpus
    evidence = [f"{state_file.path}: {_summary(node.checkpoint)}", f"online CPUs: {online}"]
    remedy = repair_checkpoint(state_file.path)
    cause = _objection(node, online)
    if cause and node.facts.prepared:
        message = (
            f"At the kubelet's next start, `cpuwarden agent --prepare` will repair its state file: {cause}."
        )
        remedy = "None is needed. Containers will keep the CPUs that still hold."
        yield Finding(Cause.STALE_CHECKPOINT, Severity.INFO, message, evidence, remedy)
    elif cause:
        message = f"The kubelet will refuse its state file and exit at its next start: {cause}."
        yield Finding(Cause.STALE_CHECKPOINT, Severity.ERROR, message, evidence, remedy)
    elif returning and not node.facts.prepared and _objection(node, online | returning):
        message = f"If a reboot brings CPUs {returning} back online, the kubelet will refuse its state file."
        evidence.append("nothing on the kernel's command line keeps them offline")
        yield Finding(Cause.STALE_CHECKPOINT, Severity.WARNING, message, evidence, remedy)


def _objection(node: Snapshot, online: CpuSet) -> str | None:
    checkpoint = node.checkpoint
    if checkpoint is None:
        return "it is damaged"
    return objection(checkpoint, node.kubelet, online, node.stock_pools.reserved)


def _summary(checkpoint: Checkpoint | None) -> str:
    if checkpoint is None:
        return "not a whole state file"
    granted = granted_cpus(checkpoint) or "none"
    return f"policy {checkpoint.policy}, shared pool {checkpoint.shared or 'empty'}, granted {granted}"
