"""What many pod starts and stops leave behind. Each churn measures after a warm-up and again at its end."""

import gc
import os
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import cpuwarden
from cpuwarden.core.pods import Qos
from tests.support.agent_node import agent_node
from tests.support.eventually import eventually
from tests.support.static_pods import StaticPods
from tests.support.warden import Warden, cgroups_of_its_own

HEAP, RESIDENT = "bytes on the heap", "anonymous bytes resident"
# Dictionaries resize in steps and the allocator keeps whole arenas, so equal states differ a little.
SLACK = {HEAP: 64 * 2**10, RESIDENT: 2**20}
# pathlib interns each name, so Python replaces its 0.9 MiB table of interned strings now and then. By default
# glibc answers the first such free by keeping blocks of that size, which adds noise; see mallopt(3).
_RETURN_LARGE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(128 * 2**10)}
PATIENCE_S = 120


def grown(before, after):
    return [name for name in before if after[name] > before[name] + SLACK.get(name, 0)]


async def churn_under_agent(warm_up, starts):
    """The real NRI plugin and manager, between a fake runtime and the fake kernel."""
    async with agent_node() as node:
        await node.runtime.launch("resident", cpu=1)
        tracemalloc.start()
        try:
            before = await _churn_over_nri(node, range(warm_up))
            return before, await _churn_over_nri(node, range(warm_up, warm_up + starts))
        finally:
            tracemalloc.stop()


async def _churn_over_nri(node, numbers):
    for number in numbers:
        qos, cpu = [(Qos.GUARANTEED, 2), (Qos.BURSTABLE, 0.1), (Qos.BEST_EFFORT, 0)][number % 3]
        container = await node.runtime.launch(f"pod-{number:05}", qos, cpu)
        await node.runtime.stop_pod(container.pod)
        await node.runtime.remove_pod(container.pod)
    node.loop.look_everywhere()
    await node.rest()
    node.store.flush()
    node.manager.enforcer.files.flush()
    for test_record in (node.kernel.writes, node.replies, node.listener.notices):
        test_record.clear()
    gc.collect()
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{cpuwarden.__path__[0]}/*")])
    return {
        HEAP: sum(trace.size for trace in ours.traces),
        "cgroups": len(node.kernel.cpuset.groups),
        **_held_by("self", node.state_dir),
    }


def churn_under_run(top, warm_up, starts, at_once):
    """`cpuwarden run` with real processes, in real cgroups beneath this process's own."""
    with cgroups_of_its_own() as cgroups:
        warden = Warden(StaticPods(top), enter=cgroups.values())
        try:
            warden.pods.add("resident")
            with patch.dict(os.environ, _RETURN_LARGE_BLOCKS):
                warden.start().started("resident")
            before = _churn_in_batches(warden, cgroups, range(warm_up), at_once)
            return before, _churn_in_batches(warden, cgroups, range(warm_up, warm_up + starts), at_once)
        finally:
            warden.close()


def _churn_in_batches(warden, cgroups, numbers, at_once):
    pods = warden.pods
    for first in numbers[::at_once]:
        pinned, *shared = names = [f"pod-{number:05}" for number in range(first, first + at_once)]
        pods.add(pinned, cpu=1)
        for name in shared:
            pods.add(name)
        for name in names:
            warden.started(name)
        for name in names:
            pods.remove(name)
            (pods.evidence / f"{name}.starts").unlink()
        eventually(lambda: len(os.listdir(pods.state_dir / "pods")) == 1, PATIENCE_S)
    eventually(lambda: not any((pods.state_dir / "cpus").iterdir()), PATIENCE_S)
    # The answer comes after the pass that removed those files, so the state is saved too.
    assert [row["container"] for row in warden.status()["containers"]] == ["resident"]
    # The kernel reclaims files' pages when it likes, which could hide a leak of several MiB.
    _, resident, of_files, *_ = map(int, Path(f"/proc/{warden.process.pid}/statm").read_text().split())
    return {
        RESIDENT: (resident - of_files) * os.sysconf("SC_PAGE_SIZE"),
        "cgroups": sum(1 for top in cgroups.values() for _ in os.walk(top)),
        **_held_by(warden.process.pid, pods.state_dir),
    }


def _held_by(pid, state_dir):
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "files": len(list(state_dir.rglob("*"))),
        "bytes of state": (state_dir / "state.json").stat().st_size,
    }
