"""The real kubelet, alone or registered with an API server."""

from pathlib import Path

from tests.lab.support.daemon import NODE_ADDRESS, Daemon
from tests.lab.support.guest import native_driver, replace_file, sh, this_guest
from tests.lab.support.kernel import CGROUPS, make_cpuset
from tests.lab.support.pods import MANIFESTS

CONFIG = Path("/var/lib/kubelet/config.yaml")
CHECKPOINT = Path("/var/lib/kubelet/cpu_manager_state")


class Kubelet(Daemon):
    """Keywords are KubeletConfiguration fields, and None leaves one out. `settings` is read at each start."""

    def __init__(self, *flags, **settings):
        usual_flags = [f"--config={CONFIG}", f"--node-ip={NODE_ADDRESS}", "--housekeeping-interval=5m", "-v2"]
        super().__init__("kubelet", "kubelet", *usual_flags, *flags)
        self.settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": native_driver(),
            "cpuManagerPolicy": "none",
            "enableServer": False,
            "evictionHard": {"memory.available": "10Mi"},
            "failSwapOn": False,
            "localStorageCapacityIsolation": False,
            "makeIPTablesUtilChains": False,
            "readOnlyPort": 10255,
            "reservedSystemCPUs": "0",
            "staticPodPath": str(MANIFESTS),
            **settings,
        }

    def write_config(self):
        replace_file(CONFIG, {key: value for key, value in self.settings.items() if value is not None})
        return CONFIG

    def launch(self):
        MANIFESTS.mkdir(parents=True, exist_ok=True)
        self.write_config()
        return super().launch()

    def is_ready(self):
        return "Starting Kubelet Plugin Manager" in self.log()


def make_narrow_root(cpus):
    """Makes the cgroup for `cgroupRoot: /pods`, limited to these CPUs, and returns its path."""
    guest = this_guest()
    path = "/pods.slice" if guest.systemd else "/pods"
    if guest.systemd and guest.cgroup == "v2":
        # The slice has the controllers that the kubelet insists on only while a unit in it asks for them.
        sh("systemd-run", "--quiet", "--slice=pods.slice", "--property=Delegate=yes", "sleep", "infinity")
        sh("systemctl", "set-property", "--runtime", "pods.slice", f"AllowedCPUs={cpus}")
        (CGROUPS / "cgroup.subtree_control").write_text("+hugetlb")
    else:
        make_cpuset(path, cpus)
    return path
