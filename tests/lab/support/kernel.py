"""What the kernel says about processes and cgroups, read without any of the product's code.

CPU sets are strings in the kernel's list syntax.
"""

from pathlib import Path

from tests.lab.support.guest import this_guest

CGROUPS = Path("/sys/fs/cgroup")


def allowed_cpus(pid):
    return Path(f"/proc/{pid}/status").read_text().partition("Cpus_allowed_list:")[2].split()[0]


def cpu_ids(cpus):
    """The ids in a list such as "0-2,5"."""
    ranges = [item.split("-") for item in cpus.split(",") if item]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def cgroup_folder(path="/", controller="cpuset"):
    hierarchy = CGROUPS / controller if this_guest().cgroup == "v1" else CGROUPS
    return hierarchy / path.lstrip("/")


def cgroup_of(pid, controller="cpuset"):
    """The path of a process's cgroup, from the top of the hierarchy."""
    wanted = controller if this_guest().cgroup == "v1" else ""
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if wanted in controllers.split(","):
            return path
    raise AssertionError(f"process {pid} is in no {controller} cgroup")


def read_cgroup(path, file):
    return _cgroup_file(path, file).read_text().strip()


def write_cgroup(path, file, value):
    _cgroup_file(path, file).write_text(f"{value}\n")


def _cgroup_file(path, file):
    controller = "cpuset" if file.startswith("cgroup.") else file.partition(".")[0]
    return cgroup_folder(path, controller) / file


def effective_cpus(path):
    return read_cgroup(
        path, "cpuset.effective_cpus" if this_guest().cgroup == "v1" else "cpuset.cpus.effective"
    )


def cpu_quota_us(path):
    """None where there is no quota."""
    quota = read_cgroup(path, "cpu.cfs_quota_us" if this_guest().cgroup == "v1" else "cpu.max").split()[0]
    return None if quota in ("-1", "max") else int(quota)


def make_cpuset(path, cpus):
    """Makes a cgroup as an administrator would: in every hierarchy, with every controller."""
    parent = str(Path(path).parent)
    if this_guest().cgroup == "v1":
        for hierarchy in CGROUPS.iterdir():
            (hierarchy / path.lstrip("/")).mkdir(exist_ok=True)
        write_cgroup(path, "cpuset.mems", read_cgroup(parent, "cpuset.mems"))
    else:
        controllers = read_cgroup(parent, "cgroup.controllers").split()
        write_cgroup(parent, "cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))
        cgroup_folder(path).mkdir(exist_ok=True)
    write_cgroup(path, "cpuset.cpus", cpus)


def set_cpu_online(cpu, online):
    Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text("1" if online else "0")
