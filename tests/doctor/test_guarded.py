"""`doctor` on a node whose static kubelet is guarded, and what it takes from cpuwarden's own status."""

import socket
import threading
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.core.cpuset import NO_CPUS
from cpuwarden.core.notices import Condition, Mode
from cpuwarden.doctor.gather import gather
from cpuwarden.formats.status import SOCKET_FILE, ContainerStatus, Report, State, Status, encode
from cpuwarden.linux.files import short_address
from cpuwarden.machine.load import load_machine
from tests.support.dumps import with_offline
from tests.support.nodes import Node, busy_node, doctor, narrow_root_node, warden_yaml


def corrected_node(version=2, **settings):
    """The kubelet granted 2-3, which its root cgroup lacks."""
    node = narrow_root_node(version)
    node.pod("db", "19,39", granted="2-3")
    node.cgroup(node.cgroup_of["db"], "19,39")
    node.pod("web", "0-1,6-18,20-38")
    node.checkpoint("0-1,4-39")
    node.guard(corrected={"db": "19,39"}, **settings)
    return node


def found(root):
    report = doctor("--machine", root)
    return [(finding["id"], finding["severity"]) for finding in report["findings"]]


@contextmanager
def answering(root, answer):
    with (
        socket.socket(socket.AF_UNIX) as server,
        short_address(root / "var/lib/cpuwarden" / SOCKET_FILE) as at,
    ):
        server.bind(at)
        server.listen()
        server.settimeout(30)

        def serve():
            with server.accept()[0] as connection:
                connection.sendall(answer)

        thread = threading.Thread(target=serve)
        thread.start()
        yield
        thread.join()


@pytest.mark.parametrize("mode", ["auto", "guard", "observe"])
def test_an_agent_beside_a_sound_static_kubelet_is_no_conflict(tmp_path, mode):
    node = busy_node()
    node.guard(mode=mode)
    assert doctor("--machine", node.save(tmp_path)) == {"findings": [], "skipped": []}


@pytest.mark.parametrize("version", [1, 2])
def test_a_corrected_grant_under_a_narrow_root_is_sound(tmp_path, version):
    assert found(corrected_node(version).save(tmp_path)) == [("allocatable-mismatch", "warning")]


@pytest.mark.parametrize("settings", [{"running": False}, {"mode": "observe"}])
def test_the_stock_faults_are_back_when_nothing_guards_and_the_remedy_is_to_guard(tmp_path, settings):
    first = doctor("--machine", corrected_node(**settings).save(tmp_path))["findings"][0]
    assert (first["id"], first["severity"]) == ("root-cpuset-ignored", "error")
    assert first["remedy"].startswith("Install cpuwarden's agent in guard mode")


def test_a_correction_is_held_against_the_kernel_like_any_grant(tmp_path):
    node = corrected_node()
    node.cgroup(node.cgroup_of["db"], "19")
    node.pod("late", "0-1,6-39")
    errors = [cause for cause, severity in found(node.save(tmp_path)) if severity == "error"]
    assert errors == ["grant-not-enforced", "exclusive-cpu-shared"]


def test_uneven_cores_and_child_cgroups_do_no_harm_under_a_guard(tmp_path):
    node = Node("cores=4,threads=2", version=1)
    node.files = with_offline(node.files, "7")
    node.checkpoint("0-6")
    node.cgroup(f"{node.pod('proxy', '0-6')}/child", "0-6")
    assert {cause for cause, _ in found(node.save(tmp_path / "stock"))} == {
        "uneven-cores",
        "child-cgroup-blocks-update",
    }
    node.guard()
    assert found(node.save(tmp_path / "guarded")) == []


@pytest.mark.parametrize(("ready", "severity"), [(True, "warning"), (False, "error")])
def test_conditions_and_degraded_containers_are_reported_and_captured(tmp_path, ready, severity):
    node = busy_node()
    node.guard()
    root = node.save(tmp_path / "node")
    rows = [
        ContainerStatus(f"default/{state}", "app", state, False, NO_CPUS, NO_CPUS, "no CPU is free", None)
        for state in (State.DEGRADED, State.RUNNING)
    ]
    conditions = [
        Condition(name, f"about {name}") for name in ("grant-corrected", "container-degraded", "new")
    ]
    status = Status(
        mode=Mode.GUARD, enforcement="cgroup", ready=ready, conditions=conditions, containers=rows
    )
    with answering(root, encode(Report(status))):
        CliRunner().invoke(cpuwarden, ["capture", "--machine", str(root), str(tmp_path / "node.tar.gz")])
    findings = doctor("--machine", tmp_path / "node.tar.gz")["findings"]
    assert [(each["id"], each["severity"], each["evidence"]) for each in findings] == [
        ("agent-condition", severity, ["about new"]),
        ("container-degraded", "warning", ["default/degraded/app: no CPU is free"]),
        ("agent-condition", "info", ["about grant-corrected"]),
    ]


def test_an_agent_that_gives_no_answer_is_not_taken_for_one_with_nothing_to_report(tmp_path):
    node = busy_node()
    node.guard()
    with answering(node.save(tmp_path), b""):
        skipped = doctor("--machine", tmp_path)["skipped"]
    assert [each["id"] for each in skipped] == ["agent-condition", "container-degraded"]


def test_given_settings_are_taken_with_the_running_agents_group(tmp_path):
    node = busy_node()
    node.guard()
    group = {"name": "fast", "nodeSelector": {"pool": "fast"}, "settings": {"isolateHost": True}}
    node.files["/next.yaml"] = warden_yaml(nodeGroups=[group])
    status = Status(mode=Mode.GUARD, group="fast", enforcement="cgroup", ready=True)
    with answering(node.save(tmp_path), encode(Report(status))):
        config = gather(load_machine(str(tmp_path)), [tmp_path / "next.yaml"]).warden.config
    assert (config.fields["isolateHost"], config.warnings) == (True, [])
