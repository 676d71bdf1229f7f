"""While systemd takes its time over a job, the event loop goes on, and what the job undoes is put back."""

import threading

import pytest

from cpuwarden.core.cgroups.names import CgroupNames
from cpuwarden.core.settings import CgroupDriver
from cpuwarden.linux.cgroups.fs import Cgroups, MountedHierarchy
from cpuwarden.runtimes.contract import Placement
from cpuwarden.runtimes.process.cgroups.pods import CgroupManager
from cpuwarden.runtimes.process.cgroups.root import CgroupRoot
from tests.support.eventually import eventually
from tests.support.static_pods import is_alive
from tests.support.warden import cgroups_of_its_own


class SlowSystemd:
    """Does nothing, and holds the calls of one method until the test lets them go."""

    def __init__(self):
        self.slow = None
        self.limited = []
        self.busy, self.go = threading.Event(), threading.Event()

    def __getattr__(self, method):
        def call(*arguments):
            if method == self.slow:
                self.busy.set()
                assert self.go.wait(60)
            if method == "set_limits":
                self.limited.append(arguments[0])

        return call


@pytest.fixture
def systemd():
    return SlowSystemd()


@pytest.fixture
def root(systemd):
    with cgroups_of_its_own() as folders:
        cgroups = Cgroups(1, {name: MountedHierarchy(str(folder)) for name, folder in folders.items()})
        names = CgroupNames(CgroupDriver.SYSTEMD, "/")
        manager = CgroupManager(cgroups, names, systemd)
        manager.create_kubepods(None)
        yield CgroupRoot(cgroups, names, pods=manager)


@pytest.fixture
def running(root, start, systemd):
    running = start(root=root)
    yield running
    systemd.go.set()
    running.stop()


@pytest.mark.parametrize("method", ["start_slice", "start_scope", "set_limits", "stop_unit"])
def test_a_request_to_stop_is_heard_meanwhile(pods, running, systemd, method):
    pods.add("web")
    web = eventually(lambda: pods.pid("web"))
    systemd.slow = method
    pods.add("job", "true", request="100m", spec={"restartPolicy": "Never"})
    assert systemd.busy.wait(15)
    running.cancel()
    eventually(lambda: not is_alive(web))
    systemd.go.set()
    running.wait()
    assert not pods.supervisors()


def test_a_container_is_told_the_cpus_that_it_has_once_systemd_is_done(pods, running, systemd):
    systemd.slow = "start_scope"
    running.manager.placement = Placement(None, env={"CPUWARDEN_CPUS": "1"})
    pods.add("db", 'echo "$CPUWARDEN_CPUS" > told; exec sleep 600')
    assert systemd.busy.wait(15)
    running.manager.placement = Placement(None, env={"CPUWARDEN_CPUS": "2"})
    systemd.go.set()
    assert eventually(lambda: pods.read("told")) == "2\n"


def test_the_first_pass_comes_after_the_nodes_limits_since_systemd_erases_cpusets_with_them(
    root, start, systemd
):
    limited_before = []
    start(root=root, synchronize=lambda pods: limited_before.append(set(systemd.limited)))
    assert eventually(lambda: limited_before) == [
        {"kubepods.slice", "kubepods-burstable.slice", "kubepods-besteffort.slice"}
    ]


def test_a_pass_follows_a_containers_new_limits_for_the_same_reason(pods, running, systemd):
    limited_before = []
    running.manager.update_pod = lambda live: limited_before.append(set(systemd.limited))
    pods.add("db", cpu=1)
    eventually(lambda: limited_before)
    pods.add("db", cpu=2)
    eventually(lambda: any(unit.endswith(".scope") for unit in limited_before[-1]))
