"""Each file of the state folder as a release wrote it. These samples never change: add new ones."""

import json

import pytest

from cpuwarden.core.settings import CgroupDriver
from cpuwarden.formats.state import parse_state, render_state
from cpuwarden.linux.procfs import boot_id
from cpuwarden.node.enforce.journal import Journal, SavedMask, UndoJournal
from cpuwarden.runtimes.process import records
from cpuwarden.runtimes.process.cgroups.paths import RootPaths
from cpuwarden.runtimes.process.cgroups.root import Change, SavedRoot
from cpuwarden.runtimes.process.supervision import Attempt, Outcome, read_outcome
from tests.support.builders import cpus

STATE_1 = {
    "version": 1,
    "pods": {
        "u": {
            "name": "default/g",
            "cpus": {"app": "1-2"},
            "lost": {"app": "3"},
            "cgroups": {"app": "/k/p/c"},
            "mixed": ["app"],
            "moving": {"app": "1-2,4-5"},
        }
    },
    "tree": {
        "root": "/",
        "driver": "systemd",
        "choices": {"/k/p/c/child": {"cpus": None, "expected": ["0,3-7", "0-7"]}},
        "lifted_quotas": {"/k/p": {"quota_us": 200000, "period_us": 100000}},
        "slices_behind": ["/k/p"],
    },
}
MASKS_1 = {
    "masks": {
        "/system.slice": {"original": "", "room": "0-7", "expected": ["0,3-7"], "unit_property": "0-6"}
    },
    "deeds": ["irqbalance"],
}
SITE_1 = {
    "layout": {
        "driver": "systemd",
        "roots": {"cpuset": "/pods.slice"},
        "setting": "/pods",
        "uses_units": True,
        "in_own_scope": True,
    },
    "changes": [{"kind": "slice", "path": "/pods.slice", "controllers": ["cpuset"]}],
}
CONTAINER = {"name": "app", "image": "host", "command": ["true"], "resources": {"requests": {"cpu": "1"}}}
POD_1 = {
    "source": "L3BvZHMvZGIueWFtbA==",
    "document": {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "db"},
        "spec": {"containers": [CONTAINER]},
    },
}
# A pod without a UID is known by a digest of its manifest, which names its folder and its cgroup.
POD_1_UID = "2c4bc3207016ef0940967ae9e6eb9f47"


@pytest.fixture
def save(tmp_path):
    def save(name, **content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": 1, "boot_id": boot_id(), **content}))
        return path

    return save


def test_state_1():
    saved = parse_state(json.dumps(STATE_1), "state.json")
    assert saved.pods["u"].cpus == {"app": cpus("1-2")}
    assert saved.tree.fenced, "a node that it managed must count as managed"
    assert holds(json.loads(render_state(saved)), STATE_1)


def holds(whole, part):
    if not isinstance(part, dict):
        return whole == part
    return all(holds(whole[key], value) for key, value in part.items())


def test_masks_1_move_into_the_one_journal(save, tmp_path):
    save("host-masks.json", **MASKS_1)
    save("irq-masks.json", **MASKS_1)
    expected = SavedMask(cpus(""), cpus("0-7"), frozenset([cpus("0,3-7")]), cpus("0-6"))
    for section in ("host", "irq"):
        journal = Journal(UndoJournal(tmp_path), section)
        journal.load()
        assert (journal.masks, journal.deeds) == ({"/system.slice": expected}, {"irqbalance"})
        assert [path.name for path in tmp_path.iterdir()] == ["undo.json"]


def test_site_1(save):
    saved = records.load(save("site.json", content=SITE_1), SavedRoot)
    assert saved.layout == RootPaths(CgroupDriver.SYSTEMD, {"cpuset": "/pods.slice"}, "/pods", True, True)
    assert saved.changes == [Change("slice", "/pods.slice", ("cpuset",))]


def test_pod_1(save, tmp_path):
    save(f"pods/{POD_1_UID}/pod.json", content=POD_1)
    manifest = records.Records(tmp_path).load_pod(POD_1_UID)
    assert (manifest.source, manifest.document) == ("/pods/db.yaml", POD_1["document"])


def test_container_status_1(tmp_path):
    path = tmp_path / "app.status"
    path.write_text("1 app-0a1b2c 3 128 cannot execute 'db'\n")
    assert read_outcome(path) == Outcome(Attempt(path, "app-0a1b2c", 3), 128, "cannot execute 'db'")
