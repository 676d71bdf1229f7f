"""`cpuwarden run` in the guest."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab.support.guest import new_log, sh, this_guest
from tests.lab.support.kernel import CGROUPS, allowed_cpus, cgroup_folder, make_cpuset, read_cgroup
from tests.lab.support.waiting import wait_for, wait_for_value
from tests.support.static_pods import StaticPods
from tests.support.warden import Warden


def root_path(name, driver):
    return f"/{name}.slice" if driver == "systemd" else f"/{name}"


@contextmanager
def new_warden(**options):
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        warden = Warden(StaticPods(Path(top)), output=new_log("run"), **options)
        try:
            yield warden
        finally:
            warden.close()


@contextmanager
def administrators_cgroup(path, cpus):
    """It must be left with its cpuset, and with nothing in it."""
    make_cpuset(path, cpus)
    try:
        yield path
        assert read_cgroup(path, "cpuset.cpus") == cpus
        assert not cgroups_beneath(path)
    finally:
        remove_cgroup(path)


def remove_cgroup(path):
    if this_guest().systemd and path.endswith(".slice"):
        sh("systemctl", "stop", Path(path).name, check=False)
        sh("systemctl", "revert", Path(path).name, check=False)
    for top in folders_of(path):
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


def folders_of(path):
    """A cgroup's folder in each hierarchy that has it."""
    tops = {top.resolve() for top in CGROUPS.iterdir()} if this_guest().cgroup == "v1" else {CGROUPS}
    return sorted(folder for top in tops if (folder := top / path.lstrip("/")).is_dir())


def cgroups_beneath(path):
    return [
        Path(parent, name) for top in folders_of(path) for parent, names, _ in os.walk(top) for name in names
    ]


def written_cpusets(path):
    """Every `cpuset.cpus` at or beneath a cgroup."""
    return [file.read_text().strip() for file in cgroup_folder(path).glob("**/cpuset.cpus")]


def expect_cpus(pid, cpus):
    __tracebackhide__ = True
    wait_for_value(lambda: allowed_cpus(pid), cpus)


def refusal_of(warden, pod):
    """Waits until the log says why a pod has to wait."""
    __tracebackhide__ = True

    def logged():
        lines = warden.output.splitlines()
        return next((line for line in lines if f"event=CPUsRefused pod=default/{pod}" in line), None)

    return wait_for(logged, f"the refusal of {pod}")


def complaints(warden):
    return [line for line in warden.output.splitlines() if "level=info" not in line]
