"""How each cause shows in the logs of the kubelet, containerd, CRI-O, Docker, runc and crun."""

import re
from dataclasses import dataclass

from cpuwarden.doctor import remedies
from cpuwarden.doctor.configs import checkpoint_path
from cpuwarden.doctor.findings import Cause, Severity


@dataclass(frozen=True)
class Sign:
    cause: Cause
    message: str
    remedy: str
    pattern: re.Pattern[str]
    """Matches a line in lower case with its backslashes taken out, since each layer escapes quotes again."""
    severity: Severity = Severity.ERROR


def _any_of(*wordings: str) -> re.Pattern[str]:
    return re.compile("|".join(wordings))


# A line that has none of these is not looked at further.
KEYWORDS = (
    *("cpu", "cgroup", "topology", "numa nodes", "core id", "smt alignment", "static policy", "checkpoint"),
    *("ensure state", "system containers", "list pids", "unknown field", "align by socket", "none policy"),
)
# The memory manager's state file fails in the same words, and a failure to open is about rights, not CPUs.
OTHER_SUBJECTS = re.compile(r"memory[ _]?manager|open(at2?)? \S*cpuset\.cpus")

_REMOVE_CHECKPOINT = remedies.remove_checkpoint(checkpoint_path(None))

SIGNS = (
    Sign(
        Cause.CHILD_CGROUP_BLOCKS_UPDATE,
        "A container's cpuset cannot shrink, because it has a child cgroup that still holds those CPUs. "
        "It stays on CPUs that are now exclusive.",
        remedies.CHILD_CGROUP,
        _any_of(r"cpuset\.cpus[`'\"]*: device or resource busy"),
    ),
    Sign(
        Cause.ROOT_CPUSET_IGNORED,
        "The kubelet writes CPUs that a cgroup above the container does not have: it counts the whole "
        "machine, whatever the cpuset of its cgroupRoot.",
        "Add the CPUs that the root cgroup lacks to reservedSystemCPUs, and switch strict-cpu-reservation "
        f"on; `cpuwarden doctor` on the node prints the values. Or {remedies.SWITCH}.",
        _any_of(r"cpuset\.cpus[`'\"]*: permission denied"),
    ),
    Sign(
        Cause.SYSTEM_CGROUP,
        "The kubelet cannot set up the cgroup in systemCgroups, so the host's daemons stay in the root "
        "cgroup.",
        f"{remedies.SYSTEM_CGROUP_UNDER_SYSTEMD} {remedies.SYSTEM_CGROUP_MISSING}",
        _any_of(
            r"ran out of attempts to create system containers",
            r"failed to list pids for root",
            # In the JSON format, the verbosity stands between the message and its fields.
            r"failed to ensure state.{1,12}(of|containername)\W{1,4}/system(\.slice)?\"",
            r"--system-cgroups\)? was specified",
        ),
    ),
    Sign(
        Cause.RESERVED_CGROUP,
        "The kubelet cannot enforce a reservation on kubeReservedCgroup or systemReservedCgroup.",
        "Make that cgroup before the kubelet starts, on cgroup v1 in every hierarchy that the line names. "
        "Or take the reservation out of enforceNodeAllocatable.",
        _any_of(r"failed to enforce (kube|system) reserved cgroup"),
    ),
    Sign(
        Cause.NO_ALLOCATABLE_CPU,
        "The kubelet has no CPU to give to a pod that must run. It miscounted the CPUs, or reservations and "
        "other critical pods take them all.",
        "Look at the node's capacity and allocatable CPU. A capacity of 0 comes from early 1.19 kubelets "
        "on a machine with SMT off or CPUs offline: upgrade. Otherwise reserve less.",
        _any_of(
            r"no set of running pods found to reclaim resources.{0,200}res: cpu,",
            r"unable to read core id for processor",
            r"could not detect number of cpus",
            r"resource \"cpu\" has (a reservation|an allocatable) of",
            r"unable to reserve the required amount of cpus",
        ),
    ),
    Sign(
        Cause.EMPTY_SHARED_POOL,
        "Exclusive pods took the whole shared pool, and the kubelet does not start on such a state file.",
        "Drain the node and remove the file. To rule it out, switch strict-cpu-reservation off, or "
        f"{remedies.SWITCH}.\n{_REMOVE_CHECKPOINT}",
        _any_of(r"default cpuset cannot be empty"),
    ),
    Sign(
        Cause.STALE_CHECKPOINT,
        "The kubelet's CPU state file does not fit the machine or the settings any more.",
        "Undo the change to the settings or the CPUs. Or drain the node and remove the file:\n"
        + _REMOVE_CHECKPOINT,
        _any_of(
            r"static policy invalid state",
            r"current set of available cpus .{0,2000}doesn.t match",
            r"(not all|some of strictly) reserved cpus: ",
            r"configured policy \S+ differs from state checkpoint policy",
            r"overlaps with default cpuset",
            r"could not restore state from checkpoint.{0,400}cpu[ _]manager",
            r"cpumanager.{0,100}(policy configured|unable to restore state)",
            r"cpuset\.cpus[`'\"]*: numerical result out of range",
        ),
    ),
    Sign(
        Cause.DRIVER_MISMATCH,
        "The kubelet and the runtime do not set cgroups up in the same way.",
        f"{remedies.SAME_DRIVER} On cgroup v2 a unit must also have Delegate=yes for cpuset to be there.",
        _any_of(
            r"cgroup driver: .{0,20}is different from",
            r"expected cgroupspath to be of format",
            r"cri-o configured with \w+ cgroup manager, but",
            r"has some missing controllers: [a-z_, ]{0,80}cpuset",
            r"controller `cpuset` is not available",
        ),
    ),
    Sign(
        Cause.SETTINGS_REFUSED,
        "The kubelet refuses its CPU settings.",
        "`cpuwarden doctor --config FILE` says what to change.",
        _any_of(
            r"static policy requires systemreserved\.cpu",
            r"reserved-cpus: .{0,2000}is not a subset of online-cpus",
            r"(unable to parse|can.t use) reservedsystemcpus",
            r"(unknown (cpu|topology) manager policy|unsupported (cpu|topology)manager) option",
            r"(cpu|topology) manager policy \w+-level options not enabled",
            r"topology manager policy options .{0,400}require feature gates",
            r"static policy options \S+ and \S+ can not be used",
            r"none policy: received unsupported options",
            r"policy is incompatible with cpumanager",
            r"align by socket is not compatible",
            r"unsupported on machines with more than \d+ numa nodes",
        ),
    ),
    Sign(
        Cause.POD_REFUSED,
        "The kubelet refused a pod for which it had no fitting exclusive CPUs.",
        "`cpuwarden plan --like-kubelet` with the pod's manifest says why, and what would fit.",
        _any_of(
            r"not enough cpus available to satisfy request",
            r"smt alignment error",
            r"resources cannot be allocated with topology locality",
        ),
        Severity.WARNING,
    ),
)
