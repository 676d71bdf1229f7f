"""The real containerd, with runc or crun, and the containers that they run."""

import fcntl
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lab.busybox_image import PAUSE_IMAGE
from lab.layout import BUSYBOX_ARCHIVE, NEEDS
from tests.lab.support.daemon import Daemon
from tests.lab.support.guest import sh, this_guest
from tests.lab.support.kernel import allowed_cpus, cgroup_folder, cgroup_of, cpu_quota_us, is_running

CONFIG = Path("/etc/containerd/config.toml")
BUNDLES = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
RUNC_ROOT = Path("/run/containerd/runc/k8s.io")
PAUSE = "(pause)"

TEMPLATE = """\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{oci_runtime}"
SystemdCgroup = {systemd_cgroup}
[plugins."io.containerd.nri.v1.nri"]
disable = {nri_disabled}
# The usual 5 s and 2 s are meant for real CPUs.
plugin_registration_timeout = "10s"
plugin_request_timeout = "10s"
"""

# Pods use the host's network, but a node is Ready only when it has some network plugin.
LOOPBACK_NETWORK = {"cniVersion": "0.3.1", "name": "loopback", "plugins": [{"type": "loopback"}]}


class Containerd(Daemon):
    def __init__(self, *, nri=True):
        super().__init__("containerd", "containerd")
        self.nri = nri

    def launch(self):
        _install_runtime()
        if this_guest().cgroup == "v1" and this_guest().systemd:
            _return_strays_to_their_devices_cgroups()
        CONFIG.write_text(
            TEMPLATE.format(
                pause_image=PAUSE_IMAGE,
                oci_runtime=oci_runtime(),
                systemd_cgroup=json.dumps(this_guest().systemd),
                nri_disabled=json.dumps(not self.nri),
            )
        )
        networks = Path("/etc/cni/net.d")
        networks.mkdir(parents=True, exist_ok=True)
        (networks / "loopback.conflist").write_text(json.dumps(LOOPBACK_NETWORK))
        return super().launch()

    def is_ready(self):
        return "containerd successfully booted" in self.log()

    def wait_until_ready(self, timeout=180):
        super().wait_until_ready(timeout)
        import_image(BUSYBOX_ARCHIVE)
        return self


def oci_runtime():
    return "crun" if this_guest().runtime == "crun" else "runc"


@cache
def _install_runtime():
    runtime = this_guest().runtime
    if runtime:
        tree = NEEDS / "other_runtimes" / runtime
        sh("cp", "--recursive", "--symbolic-link", "--remove-destination", tree / "usr", "/")
    assert (" 1.7." in sh("containerd", "--version")) == (runtime != "containerd2")
    if runtime is None:
        _keep_runc_in_memory()


def _keep_runc_in_memory():
    """Unless it runs from a sealed file, runc 1.1 copies itself for each container, which is slow here."""
    with open(os.memfd_create("runc", os.MFD_ALLOW_SEALING), "wb") as copy:
        copy.write(Path("/usr/sbin/runc").read_bytes())
        copy.flush()
        seals = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
        fcntl.fcntl(copy, fcntl.F_ADD_SEALS, seals)
        # A file that is open for writing cannot be executed.
        read_only = os.open(f"/proc/self/fd/{copy.fileno()}", os.O_RDONLY)
    link = Path("/usr/local/bin/runc")
    # One from before a reboot leads nowhere.
    link.unlink(missing_ok=True)
    link.symlink_to(f"/proc/{os.getpid()}/fd/{read_only}")


def _return_strays_to_their_devices_cgroups():
    """With or without the agent, systemd 257 can leave a node's first pause process in its pod's
    devices cgroup. runc looks for it in its own, so a restarted containerd would drop the sandbox.
    """
    for container in running_containers():
        if container.id not in cgroup_of(container.pid, "devices"):
            home = cgroup_folder(container.cgroup(), "devices")
            home.mkdir(exist_ok=True)
            (home / "cgroup.procs").write_text(str(container.pid))


@cache
def import_image(archive):
    sh("ctr", "--namespace=k8s.io", "images", "import", archive, timeout=600)


@dataclass(frozen=True)
class Container:
    """One run of a container. A restart makes another, which is not equal to it."""

    pod: str
    name: str
    id: str
    pid: int

    @property
    def cpus(self):
        return allowed_cpus(self.pid)

    def cgroup(self, controller="cpuset"):
        """The one that the runtime made for it. Its processes can be further down, as under crun."""
        home = Path(cgroup_of(self.pid, controller))
        return str(next(path for path in (home, *home.parents) if self.id in path.name))

    def pod_cgroup(self, controller="cpuset"):
        return str(Path(self.cgroup(controller)).parent)

    @property
    def quota_us(self):
        """The tightest from its process up to its own cgroup, or None."""
        home, top = Path(cgroup_of(self.pid, "cpu")), self.cgroup("cpu")
        quotas = [cpu_quota_us(str(path)) for path in (home, *home.parents) if path.is_relative_to(top)]
        return min(filter(None, quotas), default=None)

    def shell(self, script):
        return sh(oci_runtime(), "--root", RUNC_ROOT, "exec", self.id, "sh", "-c", script).strip()


def running_containers():
    """Pause containers too. Read from runc's files, so it works while containerd is down."""
    found = []
    for pid_file in BUNDLES.glob("*/init.pid"):
        try:
            container = _container_of(pid_file.parent)
        except FileNotFoundError:
            continue
        if is_running(container.pid):
            found.append(container)
    return found


def find_container(pod, name="app"):
    return next((each for each in running_containers() if (each.pod, each.name) == (pod, name)), None)


@cache
def _container_of(bundle):
    annotations = json.loads((bundle / "config.json").read_text())["annotations"]
    # The kubelet appends the node's name to that of a static pod.
    pod = annotations["io.kubernetes.cri.sandbox-name"].removesuffix("-lab")
    name = annotations.get("io.kubernetes.cri.container-name", PAUSE)
    return Container(pod, name, bundle.name, int((bundle / "init.pid").read_text()))
