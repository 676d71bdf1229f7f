"""The short form of the searches for leaks; `make soak` runs the long one."""

import asyncio
import os

import pytest

from cpuwarden.node.manager import NodeManager
from cpuwarden.runtimes.process import records
from tests.support import leaks


def test_pods_that_come_and_go_under_the_agent_leave_nothing_behind():
    assert leaks.grown(*asyncio.run(leaks.churn_under_agent(warm_up=15, starts=45))) == []


def test_a_manager_that_forgets_no_pod_is_noticed(monkeypatch):
    monkeypatch.setattr(NodeManager, "remove_pod", lambda manager, uid: None)
    assert "bytes of state" in leaks.grown(*asyncio.run(leaks.churn_under_agent(warm_up=1, starts=3)))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU cannot be exclusive")
def test_pods_that_come_and_go_under_run_leave_only_their_log_folders(tmp_path):
    batch = 20
    before, after = leaks.churn_under_run(tmp_path, warm_up=batch, starts=batch, at_once=batch)
    assert 2 * batch <= records.DEPARTED_LOGS_KEPT
    assert after["files"] - before["files"] == batch
    assert set(leaks.grown(before, after)) - {leaks.RESIDENT} == {"files"}
