"""How each cause is worded by the kubelet, kubectl, k3s, containerd, CRI-O, Docker, runc, crun and systemd.

A wording matches a line in lower case, without backslashes and with single spaces. The first pattern wins.
"""

import re
from dataclasses import dataclass

from cpuwarden.doctor import findings
from cpuwarden.doctor.facts import checkpoint_path
from cpuwarden.doctor.findings import GUARD, MANAGE, Cause, Severity


@dataclass(frozen=True)
class LogPattern:
    cause: Cause
    message: str
    remedy: str
    wordings: tuple[re.Pattern[str], ...]
    severity: Severity = Severity.ERROR
    vague: bool = False
    """It counts only if no other line tells more."""


def _any_of(*wordings: str) -> tuple[re.Pattern[str], ...]:
    return tuple(map(re.compile, wordings))


# A line is looked at only if it holds a keyword or a stem, which sound logs seldom do. Each of them costs a
# pass over the whole log, and a stem is quick only because it starts with plain letters.
KEYWORDS = (
    *(b"alignment", b"admissionerror", b"allocate failed", b"unknown field", b"core id", b"numa nodes"),
    *(b"system containers", b"mountpoint for", b"align by socket", b"root container"),
)
STEMS = tuple(
    re.compile(stem)
    for stem in (
        rb"cpu(?:set[./,]|set cannot|s\b|manager|cfs|[ -]|\W+has |_manager\.go:\d+\]\W+could not init"
        rb"|(?<=[f-]cpu)|(?<=: cpu)|(?<=reserved cpu)|(?<=with default cpu))",
        rb"cgroup(?:[ ,-]|spath|s\)? was)",
        rb"topology(?: ?manager| loc| ?affinity ?error|(?<=-topology))",
        rb"failed to (?:run kubelet|load kubelet|start containerm|ensure state|list pids|enable controllers)",
        rb"policy(?:(?<=static policy)|(?<=none policy)|(?<=checkpoint policy))",
        rb"controller(?: `| \S+ not available)",
    )
)
# A metric that names a reason and counts none is no event.
# The memory manager fails in the same words, and so do devices. A failure to open is about rights, not CPUs.
OTHER_SUBJECTS = re.compile(
    r"memory[ _]?manager|open(at2?)? \S*cpuset\.cpus`?: permission"
    r"|allocate failed due to (?!not enou|smt)|to reclaim resources(?!.{0,200}res: cpu,)"
    r"|_total\{[^}]{0,200}\} 0$"
)

_CPUS = r"cpuset\.cpus[`'\"]*: "
_CONTROLLER = r"(cpu|cpuset|cpuacct|memory|pids|hugetlb)"
# A reason is a word of its own, and not a part of a pod's name.
_REASON = r"(?<![/-]){}(?![\w=-])"
_PLAN = "`cpuwarden plan --like-kubelet` with the node's pods says whether CPUs are the cause."
_REPAIR = findings.repair_checkpoint(checkpoint_path(None))
_CHECK_SETTINGS = "`cpuwarden doctor --config FILE` says what to change."

PATTERNS = (
    LogPattern(
        Cause.GUEST_CPUSET,
        "A cpuset was refused inside a Kata guest, whose virtual CPUs are not the host's.",
        "Upgrade Kata, so that its agent does not apply the host's CPU numbers in the guest. The node's own "
        "cgroups are not at fault.",
        _any_of(
            rf"(could not run process|kata[-_ ](agent|runtime|shim)).{{0,2000}}{_CPUS}(permission|numerical)"
        ),
    ),
    LogPattern(
        Cause.CHILD_CGROUP_BLOCKS_UPDATE,
        "A container's cpuset cannot shrink, because it has a child cgroup that still holds those CPUs. "
        "It stays on CPUs that are now exclusive.",
        findings.CHILD_CGROUP,
        _any_of(rf"{_CPUS}device or resource busy"),
    ),
    LogPattern(
        Cause.ROOT_CPUSET_IGNORED,
        "The kubelet writes CPUs that a cgroup above the container does not have: it counts the whole "
        "machine, whatever the cpuset of its cgroupRoot or kubepods. If the pod runs under Kata, the cause "
        "may be in its guest instead.",
        f"{GUARD}: it keeps containers on the CPUs that they can have. Or reserve the CPUs that the cgroup "
        "lacks and switch strict-cpu-reservation on; `cpuwarden doctor` on the node prints the values.",
        _any_of(rf"{_CPUS}permission denied"),
    ),
    LogPattern(
        Cause.EMPTY_CPUSET,
        "A cgroup with processes would be left with an empty cpuset. The kernel calls that `no space left on "
        "device`, though no disk is full.",
        "On cgroup v1, fill in cpuset.cpus and cpuset.mems of that cgroup and of those above it. If systemd "
        "logged it, the unit has no AllowedCPUs= of its own: check that the container still has its CPUs "
        "with `cpuwarden doctor`.",
        _any_of(
            r"cpuset\.(cpus|mems)[`'\"]*: no space left",
            r"cpuset\.(cpus|mems)' attribute on .{0,2000}: no space left",
            r"/cpuset[/,]\S{0,2000}(cgroup\.procs|tasks)[`'\"]*: no space left",
        ),
    ),
    LogPattern(
        Cause.SYSTEM_CGROUP,
        "The kubelet cannot set up the cgroup in systemCgroups, so the host's daemons stay in the "
        "root cgroup.",
        f"{findings.SYSTEM_CGROUP_UNDER_SYSTEMD} {findings.SYSTEM_CGROUP_MISSING}",
        _any_of(
            r"ran out of attempts to create system containers",
            r"failed to list pids for root",
            # In the JSON format, the verbosity stands between the message and its fields.
            r"failed to ensure state.{1,12}(of|containername)\W{1,4}/system(\.slice)?\"",
            r"--system-cgroups\)? was specified",
        ),
    ),
    LogPattern(
        Cause.RESERVED_CGROUP,
        "The kubelet cannot enforce a reservation on kubeReservedCgroup or systemReservedCgroup.",
        "Make that cgroup before the kubelet starts, on cgroup v1 in every hierarchy that the line names. "
        "Or take the reservation out of enforceNodeAllocatable.",
        _any_of(r"failed to enforce (kube|system) reserved cgroup"),
    ),
    LogPattern(
        Cause.MISSING_CONTROLLER,
        "The kubelet finds kubepods or its cgroupRoot missing, or without all the cgroup controllers that it "
        "needs: one is missing or not delegated there.",
        "Make the cgroupRoot before the kubelet starts, on cgroup v1 in every hierarchy. On v2, each "
        "cgroup.subtree_control above it must list cpu, cpuset, memory, pids and hugetlb: give the unit "
        "Delegate=yes, and the kubelet and the runtime the same cgroup driver.",
        _any_of(
            r"has some missing (controllers|paths)",
            r"root container \[.{0,200}\] doesn.t exist",
            r"cgroup-root .{1,200} doesn.t exist",
        ),
    ),
    LogPattern(
        Cause.MISSING_CONTROLLER,
        "A cgroup controller is missing or not delegated.",
        "If /proc/cgroups lacks it or has it disabled, boot a kernel that has it, with cgroup_enable=NAME. "
        "On cgroup v1, mount it. On v2 in a container or a user's session, delegate it: Delegate=cpu cpuset "
        "io memory pids in the unit above, such as user@.service.",
        _any_of(
            r"following cgroup subsystem not mounted",
            rf"failed to find {_CONTROLLER} cgroup[ ,]",
            rf"unable to find {_CONTROLLER} cgroup in mounts",
            rf"mountpoint for {_CONTROLLER} not found",
            r"controller `\w+` is not available",
            r"can.t be set: controller \S+ not available",
            r"level=error msg=\"failed to enable controllers",
            r"disabling cpu quotas due to missing cpu controller",
            r"error setting cgroup config.{0,2000}/cpu(set)?\.[a-z_.]+: no such file",
        ),
    ),
    LogPattern(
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
    LogPattern(
        Cause.EMPTY_SHARED_POOL,
        "Exclusive pods took the whole shared pool, and the kubelet does not start on such a state file.",
        f"To rule it out, switch strict-cpu-reservation off. {_REPAIR}",
        _any_of(r"default cpuset cannot be empty"),
    ),
    LogPattern(
        Cause.STALE_CHECKPOINT,
        "The kubelet's CPU state file does not fit the machine or the settings any more.",
        _REPAIR,
        _any_of(
            r"current set of available cpus",
            r"(not all|some of strictly) reserved cpus: ",
            r"configured policy \S+ differs from state checkpoint policy",
            r"overlaps with default cpuset",
            r"could not restore state from checkpoint.{0,400}cpu[ _]manager",
            r"delete the cpu manager checkpoint",
            r"cpumanager.{0,100}(policy configured|unable to restore state)",
            rf"{_CPUS}(numerical result out of range|invalid argument)",
            r"(update|create) container.{0,2000}requested cpus are not available",
            # These come early in their lines, and so survive a pager.
            r"static policy inval",
            r"start cpu manager err",
            r"cpu_manager\.go:\d+\]\W+(cpumanager\W+)?could not initialize checkp",
            r"failed to run kubelet: could not initialize checkp",
        ),
    ),
    LogPattern(
        Cause.DRIVER_MISMATCH,
        "The kubelet and the runtime do not set cgroups up in the same way.",
        findings.SAME_DRIVER,
        _any_of(
            r"cgroup driver: .{0,20}is different from",
            r"expected cgroupspath to be of format",
            r"cri-o configured with \w+ cgroup manager, but",
        ),
    ),
    LogPattern(
        Cause.SETTINGS_REFUSED,
        "The kubelet exits, because the static policy needs a CPU reservation.",
        "Set reservedSystemCPUs, or cpu in kubeReserved or systemReserved.",
        _any_of(r"static policy requires systemreserved\.cpu", r"unable to determine reserved cpu"),
    ),
    LogPattern(
        Cause.SETTINGS_REFUSED,
        "The kubelet refuses its CPU settings.",
        _CHECK_SETTINGS,
        _any_of(
            r"reserved-cpus: .{0,2000}is not a subset of online-cpus",
            r"(unable to parse|can.t use) reservedsystemcpus",
            r"(unknown (cpu|topology) manager policy|unsupported (cpu|topology)manager) option",
            r"(cpu|topology) manager policy \w+-level options not enabled",
            r"(cpu|topology) manager policy options .{0,400}require feature gates",
            r"static policy options \S+ and \S+ can not be used",
            r"none policy: received unsupported options",
            r"policy is incompatible with cpumanager",
            r"align by socket is not compatible",
            r"unsupported on machines with more than \d+ numa nodes",
            r"new (static|none) policy error",
            r"unknown flag: --[a-z-]{0,40}(?<=-)(cpu|topology)",
            r"invalid argument .{1,200} for \"--(cpu-|reserved-cpus|topology-)",
            r"(unrecognized feature gate:|cannot set feature gate) (cpu|topology)manager",
            r"invalid configuration: (cpucfsquota|topologymanager)",
            r"failed to parse quantity .{1,80} for \"cpu\" resource",
        ),
    ),
    LogPattern(
        Cause.SETTINGS_REFUSED,
        "The kubelet exits, because a CPU setting or a reservation in its file has the wrong type.",
        f"Put numbers and booleans in quotes there. {_CHECK_SETTINGS}",
        _any_of(
            r"struct field kubeletconfiguration\.(reservedsystemcpus|cpu|topology|(kube|system)reserved)"
        ),
    ),
    LogPattern(
        Cause.SETTINGS_REFUSED,
        "The kubelet exits, because it cannot set up its CPU manager, or does not know the name of a policy "
        "or scope. The topology and memory managers use the same words for that.",
        _CHECK_SETTINGS,
        _any_of(r"failed to initialize cpu manager", r"failed to run kubelet: unknown (policy|scope): "),
        vague=True,
    ),
    LogPattern(
        Cause.RESIZE_REFUSED,
        "The kubelet's static policy refuses in-place resizes of a Guaranteed pod's CPUs.",
        f"Recreate the pod at its new size. To resize pinned containers live, {MANAGE}.",
        _any_of(r"resize is infeasible for guaranteed pods (alongside cpu|when cpu)"),
        Severity.WARNING,
    ),
    LogPattern(
        Cause.RESIZE_REFUSED,
        "A resize is refused or waits, because the node has too little allocatable CPU left.",
        "Ask for less, or make room on the node.",
        _any_of(
            r"node didn.t have enough capacity: cpu",
            r"(resize|deferred).{0,2000}node didn.t have enough resource: cpu",
        ),
        Severity.WARNING,
    ),
    LogPattern(
        Cause.POD_REFUSED,
        "The kubelet refused a pod for which it had too few exclusive CPUs.",
        _PLAN,
        # kubectl folds a long message over several lines.
        _any_of(r"not enough cpus available to", r"due to not enough cpus", r"cpus available to satisfy req"),
        Severity.WARNING,
    ),
    LogPattern(
        Cause.POD_REFUSED,
        "The kubelet refused a pod under full-pcpus-only: its request is not whole cores, or too "
        "few are free.",
        _PLAN,
        _any_of(_REASON.format("smt ?alignment ?error")),
        Severity.WARNING,
    ),
    LogPattern(
        Cause.POD_REFUSED,
        "The kubelet refused a pod that it could not align on NUMA nodes. The cause may be CPUs, memory, "
        "huge pages or devices; the message does not say which.",
        _PLAN,
        _any_of(
            _REASON.format("topology ?affinity ?error"), r"resources cannot be allocated with topology loc"
        ),
        Severity.WARNING,
    ),
    LogPattern(
        Cause.POD_REFUSED,
        "The kubelet refused a pod because the node's pods request more CPU than is allocatable.",
        "Lower the requests or the reservation. Static pods and pods with a nodeName bypass the scheduler.",
        _any_of(_REASON.format("outofcpu"), r"node didn.t have enough resource: cpu"),
        Severity.WARNING,
    ),
    LogPattern(
        Cause.POD_REFUSED,
        "The kubelet refused a pod for want of exclusive CPUs, memory or devices; the reason does "
        "not say which.",
        "`kubectl describe pod` has the message that does. Give that to `cpuwarden doctor --log -`.",
        _any_of(_REASON.format("unexpectedadmissionerror")),
        Severity.WARNING,
        vague=True,
    ),
    LogPattern(
        Cause.LOG_CUT,
        "The kubelet exits, and a pager has cut off the reason.",
        "Read the whole lines:\njournalctl -u kubelet --no-pager | cpuwarden doctor --log -",
        _any_of(r"(failed to start containermanager|failed to run kubelet).{0,2000}(>|…)$"),
        Severity.WARNING,
        vague=True,
    ),
)
