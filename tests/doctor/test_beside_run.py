"""`doctor` on this machine's kernel, beside a real `cpuwarden run` in cgroups beneath the test's own."""

import os
from pathlib import Path

import pytest

from tests.support.eventually import eventually
from tests.support.nodes import doctor
from tests.support.static_pods import StaticPods
from tests.support.warden import Warden, cgroups_of_its_own


@pytest.fixture
def warden(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one CPU cannot be exclusive")
    with cgroups_of_its_own() as cgroups:
        warden = Warden(StaticPods(tmp_path), enter=cgroups.values())
        yield warden, cgroups["cpuset"]
        warden.close()


def test_a_sound_run_has_no_error_and_a_cpuset_widened_in_its_absence_is_found(warden):
    warden, top = warden

    def found(severity):
        report = doctor("--state-dir", warden.pods.state_dir)
        return [finding["id"] for finding in report["findings"] if finding["severity"] == severity]

    warden.pods.add("web")
    warden.pods.add("db", cpu=1)
    warden.start().started("web")
    db, _ = warden.started("db")
    eventually(lambda: "exclusive-cpu-shared" in found("warning"))
    assert found("error") == [] and "manager-down" not in found("warning")

    warden.kill()
    (container,) = (
        procs.parent for procs in top.rglob("cgroup.procs") if str(db) in procs.read_text().split()
    )
    for cgroup in (container.parent, container):
        Path(cgroup, "cpuset.cpus").write_text((top / "cpuset.cpus").read_text())
    assert found("error") == ["grant-not-enforced"] and "manager-down" in found("warning")
