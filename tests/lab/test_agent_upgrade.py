"""Today's agent takes over a node from the first release's.

The tests are one story and run in order.
"""

import pytest

from lab.layout import NEEDS
from tests.lab.support.agent import STATE_DIR, Agent
from tests.lab.support.containerd import Containerd
from tests.lab.support.guest import sh
from tests.lab.support.kernel import cpu_quota_us
from tests.lab.support.kubelet import Kubelet
from tests.lab.support.node import Node, cpus_of_all_but
from tests.lab.support.pods import first_cpus, pinned_pod, pod, remove_pods, start_pods, started
from tests.lab.support.waiting import wait_for_value
from tests.lab.support.watching import nothing_moves

pytestmark = pytest.mark.lab("v2-systemd", "v1-shell", alone=True, full=True, needs=["first_release"])

OLD_SOURCE = NEEDS / "first_release/src"
AS_RELEASED = ["env", f"PYTHONPATH={OLD_SOURCE}"]


@pytest.fixture(scope="module")
def node():
    """The old agent, with a pinned container on CPUs that nobody would choose afresh."""
    imported = sh(*AS_RELEASED, "python3", "-c", "import cpuwarden; print(cpuwarden.__file__)")
    assert imported.startswith(str(OLD_SOURCE))
    old = Agent()
    old.command[:0] = AS_RELEASED
    node = Node(Containerd(), Kubelet(), old).start()
    start_pods(pinned_pod("gone", 2), pod("shared"))
    start_pods(pinned_pod("old", 2))
    node.keep_only(["old", "shared"], "0-2,5-7", pinned=["old/app"])
    wait_for_value(lambda: cpu_quota_us(started("old").pod_cgroup("cpu")), None)
    return node


def test_the_upgrade_moves_nothing_and_writes_nothing(node):
    with nothing_moves():
        assert node.agent.stop() == 0
        node.agent = Agent().start()
    assert node.agent.container_status("old")["cpus"] == started("old").cpus == "3-4"
    assert node.agent.metric("cpuwarden_kernel_writes_total") == 0
    assert list(STATE_DIR.glob("*corrupt*")) == []


def test_the_free_cpus_are_still_granted_and_returned(node):
    start_pods(pinned_pod("new", 2))
    assert first_cpus("new") == ["1-2"]
    assert cpus_of_all_but("old/app", "new/app") == {"0,5-7"}
    remove_pods("new")
    wait_for_value(lambda: cpus_of_all_but("old/app"), {"0-2,5-7"})


def test_release_undoes_what_the_old_agent_set(node):
    node.agent.stop()
    sh("cpuwarden", "release")
    assert cpus_of_all_but() == {"0-7"}
    assert cpu_quota_us(started("old").pod_cgroup("cpu")) == 200_000
