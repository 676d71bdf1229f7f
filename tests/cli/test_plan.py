import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.kubelet.checkpoint import parse_checkpoint, render_checkpoint
from tests.support.nodes import warden_yaml
from tests.support.plan_command import F8, N16, S8, event, manifest, run_plan

STATIC = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}


@pytest.fixture
def plan(tmp_path):
    def plan(documents, *arguments, **options):
        return json.loads(run_plan(tmp_path, documents, *arguments, **options).stdout)

    return plan


@pytest.fixture
def text(tmp_path):
    def text(documents, **options):
        return " ".join(run_plan(tmp_path, documents, output="text", **options).stdout.split())

    return text


@pytest.fixture
def state(tmp_path):
    def state(shared, policy="static", **cpus_by_uid):
        entries = {uid: {"app": CpuSet.parse(cpus)} for uid, cpus in cpus_by_uid.items()}
        (tmp_path / "state").write_text(render_checkpoint(policy, CpuSet.parse(shared), entries))
        return "--state", tmp_path / "state"

    return state


def test_the_json_has_the_promised_keys(tmp_path):
    first = manifest("a", 2)
    result = run_plan(tmp_path, [first, manifest("b", 3), event("DELETED", first)])
    added = {"action": "add", "admitted": True, "reason": None, "message": "", "qos": "Guaranteed"}
    removed = {"action": "remove", "admitted": None, "reason": None, "message": "", "qos": None}
    assert (result.exit_code, result.stderr) == (0, "")
    assert json.loads(result.stdout) == {
        "usable": "0-7",
        "reserved": "0",
        "shared": "0-2,6-7",
        "allocatable_millicpu": 7000,
        "assignments": {"default/b": {"app": "3-5"}},
        "steps": [
            {**added, "pod": "default/a", "cpus": {"app": "1-2"}, "preempted": [], "shared": "0,3-7"},
            {**added, "pod": "default/b", "cpus": {"app": "3-5"}, "preempted": [], "shared": "0,6-7"},
            {**removed, "pod": "default/a", "cpus": {}, "preempted": [], "shared": "0-2,6-7"},
        ],
    }


def test_a_refused_pod_gives_status_1_and_is_not_tried_again(tmp_path):
    big = manifest("big", 6)
    result = run_plan(tmp_path, [big, manifest("late", 4), event("DELETED", big)])
    plan = json.loads(result.stdout)
    assert result.exit_code == 1
    assert [step["reason"] for step in plan["steps"]] == [None, "UnexpectedAdmissionError", None]
    assert plan["assignments"] == {}


def test_bad_input_gives_status_2_with_its_place_and_no_output(tmp_path):
    result = run_plan(tmp_path, [manifest("a", 1), manifest("b", "2x")])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "standard input, document 2: spec.containers[0].resources.limits.cpu: '2x' is not" in result.stderr


def test_an_init_containers_spare_cpus_go_back_unless_the_kubelet_is_predicted(plan):
    pods = [manifest("a", 2, init_cpu=4)]
    ours, kubelets = plan(pods), plan(pods, "--like-kubelet")
    assert ours["steps"][0]["cpus"] == kubelets["steps"][0]["cpus"] == {"init": "1-4", "app": "1-2"}
    assert (ours["assignments"], ours["shared"]) == ({"default/a": {"app": "1-2"}}, "0,3-7")
    assert kubelets["shared"] == "0,5-7"


def test_a_critical_pod_preempts_for_exclusive_cpus(plan):
    pods = [manifest("low", 6), manifest("vital", 4, priorityClassName="system-node-critical")]
    assert plan(pods)["steps"][1]["preempted"] == ["default/low"]
    assert plan(pods, "--like-kubelet")["steps"][1]["admitted"] is False


def test_a_pod_that_runs_shared_when_full_is_pinned_once_there_is_room(plan):
    # Without a reservation all eight CPUs are allocatable, though only seven can be exclusive.
    big = manifest("big", 6)
    patient = manifest("patient", 2, metadata={"annotations": {"cpuwarden/when-full": "shared"}})
    outcome = plan([big, patient, event("DELETED", big)], config={"cpuManagerPolicy": "static"})
    assert (outcome["steps"][1]["admitted"], outcome["steps"][1]["cpus"]) == (True, {})
    assert "app not pinned" in outcome["steps"][1]["message"]
    assert outcome["assignments"] == {"default/patient": {"app": "1-2"}}


def test_the_explanation_names_the_init_container_without_limits(plan, text):
    pod = manifest("db", 2, initContainers=[{"name": "chown"}])
    explanation = "init container chown has no limits, so the pod is Burstable"
    assert explanation in plan([pod])["steps"][0]["message"]
    assert explanation in text([pod])


def test_the_text_suggests_whole_cores(text):
    config = {**STATIC, "reservedSystemCPUs": "0,4", "cpuManagerPolicyOptions": {"full-pcpus-only": "true"}}
    shown = text([manifest("odd", 3)], machine=S8, config=config)
    assert "default/odd (Guaranteed): refused, SMTAlignmentError" in shown
    assert "ask for 2 or 4" in shown


def test_the_text_draws_the_map_and_tells_like_replicas_once(text):
    template = {"spec": manifest("", "100m")["spec"]}
    web = {"kind": "Deployment", "metadata": {"name": "web"}, "spec": {"replicas": 20, "template": template}}
    shown = text([manifest("db", 2), web])
    assert "0r 1A 2A 3. 4. 5. 6. 7." in shown
    assert "A default/db app 1-2" in shown
    assert "default/web-0 and 19 more like it" in shown
    assert "21 pods admitted, 0 refused" in shown


def test_a_manifest_cannot_drive_the_terminal(tmp_path):
    pod = manifest("a", 1, metadata={"annotations": {"cpuwarden/smt": "\x1b[2J[red]"}})
    result = run_plan(tmp_path, [pod, {"kind": "\x1b[2J"}], output="text")
    assert "[red]" in result.stdout
    assert result.output.count("\\x1b[2J") == 2


def test_the_svg_names_the_owners(tmp_path):
    picture = ElementTree.fromstring(run_plan(tmp_path, [manifest("db", 2)], output="svg").stdout)
    assert "default/db app" in "".join(picture.itertext())


def test_the_output_says_when_the_kubelets_file_means_none(tmp_path):
    result = run_plan(tmp_path, [manifest("a", 2)], "--write-state", tmp_path / "out", config={})
    assert "sets no cpuManagerPolicy" in result.stderr
    assert "policy is none" in json.loads(result.stdout)["steps"][0]["message"]
    assert (tmp_path / "out").read_text() == '{"policyName":"none","defaultCpuSet":"","checksum":1353318690}'


def test_saved_pods_stay_where_they_are_and_are_keyed_by_uid(plan, state):
    outcome = plan([manifest("new", 2)], *state("0-4,7-15", u1="5-6"), machine=N16)
    assert outcome["assignments"] == {"u1": {"app": "5-6"}, "default/new": {"app": "1-2"}}


def test_saved_state_is_refitted_and_each_move_explained(tmp_path, state):
    result = run_plan(tmp_path, [], *state("0-1,3-8,10-15", u1="2,9"))
    assert json.loads(result.stdout)["assignments"] == {"u1": {"app": "1-2"}}
    assert "u1: container app moves from 2,9 to 1-2: CPU 9 is offline or not on this machine" in result.stderr


def test_a_state_of_the_other_policy_stops_only_the_kubelet(tmp_path, plan, state):
    arguments = state("", policy="none")
    assert plan([manifest("a", 2)], *arguments)["assignments"] == {"default/a": {"app": "1-2"}}
    assert run_plan(tmp_path, [], *arguments, "--like-kubelet").exit_code == 2


def test_a_wrong_checksum_is_a_warning(tmp_path):
    (tmp_path / "state").write_text('{"policyName":"static","defaultCpuSet":"0-7","checksum":1}')
    result = run_plan(tmp_path, [], "--state", tmp_path / "state")
    assert result.exit_code == 0
    assert "checksum is wrong" in result.stderr


def test_a_listed_pod_that_is_in_the_state_counts_once_and_can_leave(plan, state):
    arguments = state("0-2,5-6", u1="3-4", u2="7")
    running = manifest("a", 2, init_cpu=4, metadata={"uid": "u1"})
    leaving = event("DELETED", manifest("b", 1, metadata={"uid": "u2"}))
    assert plan([running, leaving], *arguments)["assignments"] == {"default/a": {"app": "3-4"}}


def test_the_old_state_format_is_keyed_by_container_id(tmp_path, plan):
    (tmp_path / "state").write_text('{"policyName":"static","defaultCpuSet":"0-5","entries":{"ab12":"6-7"}}')
    assert plan([], "--state", tmp_path / "state")["assignments"] == {"ab12": {"ab12": "6-7"}}


def test_a_written_state_accounts_for_cpus_that_are_not_usable(tmp_path, plan):
    (tmp_path / "ours").write_text("kind: WardenConfiguration\nallowedCPUs: 0-3")
    plan([manifest("a", 2)], "--config", tmp_path / "ours", "--write-state", tmp_path / "out")
    assert str(parse_checkpoint((tmp_path / "out").read_text(), "out").shared) == "0,3-7"
    assert run_plan(tmp_path, [], "--like-kubelet", "--state", tmp_path / "out").exit_code == 0


def test_writing_the_state_to_a_pipe_leaves_the_pipe(tmp_path, plan):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        plan([], "--write-state", tmp_path / "pipe")
        assert json.load(reader)["defaultCpuSet"] == "0-7"
    assert (tmp_path / "pipe").is_fifo()


def test_a_state_that_cannot_be_written_is_bad_input(tmp_path):
    result = run_plan(tmp_path, [], "--write-state", tmp_path / "gone/state")
    assert result.exit_code == 2
    assert "gone/state: cannot be written" in result.stderr


def test_standard_input_serves_one_input_only(tmp_path):
    assert "only once" in run_plan(tmp_path, [manifest("a")], "--state", "-").stderr


def modules_loaded_by_a_json_plan(manifest_text):
    command = [sys.executable, "-X", "importtime", "-m", "cpuwarden", "plan", "-", "-o", "json"]
    result = subprocess.run(
        [*command, "--machine", F8], input=manifest_text, capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


NEEDLESS = {
    "aiohttp",
    "asyncio",
    "google",
    "grpclib",
    "lightkube",
    "prometheus_client",
    "rich",
    "cpuwarden.node",
}


def test_json_output_loads_only_what_its_input_needs():
    loaded = modules_loaded_by_a_json_plan(f"---\n{json.dumps(manifest('a', 1))}")
    assert {"yaml", "cpuwarden.core.decide"} <= loaded
    assert loaded & NEEDLESS == set()


def test_the_manuals_example_prints_what_the_manual_shows(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/plan.md").read_text()
    for name, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(content)
    command, shown = re.search(r"```console\n\$ cpuwarden (.*?)\n(.*?)```", page, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(cpuwarden, command.split()).output.split() == shown.split()


@pytest.mark.parametrize("flags", [(), ("--like-kubelet",)])
def test_a_finished_pod_in_the_state_file_holds_nothing(plan, state, flags):
    done = {**manifest("done", 6, metadata={"uid": "u1"}), "status": {"phase": "Succeeded"}}
    outcome = plan([done, manifest("new", 4)], *state("0,7", u1="1-6"), *flags)
    assert outcome["assignments"] == {"default/new": {"app": "1-4"}}


def test_a_resize_is_predicted_from_a_state_file(plan, state):
    outcome = plan([manifest("a", 4, metadata={"uid": "u1"})], *state("0,3-7", u1="1-2"))
    assert outcome["assignments"] == {"default/a": {"app": "1-4"}}


def test_a_mistake_in_many_pods_is_told_once_even_if_they_are_refused(tmp_path):
    pods = [manifest(name, 9, metadata={"annotations": {"cpuwarden/cpu": "shared"}}) for name in "abc"]
    (warning,) = run_plan(tmp_path, pods).stderr.splitlines()
    assert "default/a and 2 more: the annotation 'cpuwarden/cpu' is not known" in warning


def test_the_state_is_not_written_to_a_file_named_dash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_plan(tmp_path, [], "--write-state", "-").exit_code == 2
    assert not (tmp_path / "-").exists()


@pytest.mark.parametrize(
    ("balancing", "latency", "allowed", "expected"),
    [
        ("disabled", "0", True, "exclusive on 1-2, no load balancing, wake latency at most 0 us"),
        ("enabled", "20", True, "exclusive on 1-2, wake latency at most 20 us"),
        ("off", "20", True, "cpuwarden/load-balancing cannot be 'off'"),
        ("enabled", "20us", True, "cpuwarden/max-wake-latency-us cannot be '20us'"),
        ("disabled", "0", False, "set allowLowLatency"),
    ],
)
def test_low_latency_annotations_are_shown_or_refused(tmp_path, balancing, latency, allowed, expected):
    annotations = {"cpuwarden/load-balancing": balancing, "cpuwarden/max-wake-latency-us": latency}
    (tmp_path / "warden.yaml").write_text(warden_yaml(allowLowLatency=allowed))
    pod = manifest("fast", 2, metadata={"annotations": annotations})
    result = run_plan(tmp_path, [pod], "--config", tmp_path / "warden.yaml", output="text")
    assert expected in " ".join(result.stdout.split())
    assert result.exit_code == (0 if "exclusive on" in expected else 1)
