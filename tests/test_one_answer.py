"""`plan`, `run`, `agent` and `scheduler` give one verdict and the same CPUs."""

from dataclasses import replace

import pytest
from msgspec import structs

from cpuwarden.cluster import report
from cpuwarden.core import plan, request
from cpuwarden.core.allocator.pod import PodAllocator
from cpuwarden.node import queue
from cpuwarden.node.enforce import cpusets
from cpuwarden.runtimes.cri.nri import messages
from cpuwarden.runtimes.cri.store import PodStore
from tests.support.one_answer import run_cases

SEEDS = range(70)


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def test_every_command_gives_the_same_verdicts_and_cpus(tmp_path):
    seen = +run_cases(tmp_path, SEEDS)
    assert seen.keys() >= {
        "admitted",
        "came round the scheduler",
        "compared with a degraded pod",
        "left",
        "over capacity",
        "refused: InvalidAnnotation",
        "refused: SMTAlignmentError",
        "refused: UnexpectedAdmissionError",
        "resized",
        "stalled in an init container",
        "tried again",
    }


def test_the_agent_follows_a_hint_that_only_the_search_could_have_found(tmp_path):
    assert run_cases(tmp_path, [3063])["scheduled"]


def test_a_pod_that_misses_both_whole_cores_and_the_shared_pools_minimum_gets_one_reason(tmp_path):
    assert run_cases(tmp_path, [5677, 8507])["refused: UnexpectedAdmissionError"] >= 2


def plan_forgets_departures(patch):
    patch.setattr(plan, "PodRemoved", lambda uid, real=plan.PodRemoved: real(""))


def run_overlooks_annotations(patch):
    offered = queue.PodOffered
    patch.setattr(queue, "PodOffered", lambda pod, claims: offered(replace(pod, annotations={}), claims))


def the_agent_overlooks_resizes(patch):
    patch.setattr(PodStore, "resize", lambda *_: messages.Placement())


def the_report_drops_the_policy_options(patch):
    real = report._describe_settings
    patch.setattr(report, "_describe_settings", lambda *it: structs.replace(real(*it), options=()))


def nothing_reaches_the_kernel(patch):
    patch.setattr(cpusets, "write_cpus", lambda *_, top: None)


def every_command_grants_a_cpu_too_many(patch):
    whole_cpus = request._whole_cpus
    patch.setattr(
        request, "_whole_cpus", lambda container: whole_cpus(container) and whole_cpus(container) + 1
    )
    patch.setattr(PodAllocator, "budget", property(lambda _: 10_000, lambda *_: None), raising=False)


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (plan_forgets_departures, "no one answer"),
        (run_overlooks_annotations, "no one answer"),
        (the_agent_overlooks_resizes, "no one answer"),
        (the_report_drops_the_policy_options, "no one answer"),
        (nothing_reaches_the_kernel, "no one answer.*CPUsNotEnforced"),
        (every_command_grants_a_cpu_too_many, "more than it requests"),
    ],
)
def test_a_broken_path_is_found_out(tmp_path, monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_cases(tmp_path, SEEDS)
