"""`status`, `plan` and `doctor` through a server that answers as the API server does."""

import json
import subprocess
import sys
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit
from xml.etree import ElementTree

import pytest
import yaml
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden
from cpuwarden.cluster.report import STALE_AFTER_S, describe_examination, failed_examination
from cpuwarden.core.assignments import PodAssignment
from cpuwarden.core.notices import Condition
from cpuwarden.core.settings import CpuPolicy, NumaPolicy
from tests.cluster.api_objects import NOW, corrected_node, stored_pod, stored_report
from tests.cluster.fake_api import write_kubeconfig
from tests.support.builders import N16, burstable, cpus, empty_node, guaranteed, place
from tests.support.plan_command import F8, manifest

CHECKOUT = Path(__file__).resolve().parents[2]
STATIC = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}
CLEAR_SCREEN = "\x1b[2J"
FINDING = {"id": "nri-disabled", "severity": "warning", "message": "Off.", "evidence": ["a"], "remedy": "On."}


class Cluster:
    """One node, named a, with eight CPUs. `faults` gives the status with which a resource is refused."""

    def __init__(self):
        self.reports, self.pods, self.faults, self.nodes = [], [], {}, []
        self.kubelet = {"cpuManagerPolicy": "none", "reservedSystemCPUs": "0"}
        self.status = {
            "capacity": {"cpu": "8", "memory": "4Gi"},
            "allocatable": {"cpu": "7", "memory": "3Gi", "pods": "110"},
            "nodeInfo": {"kubeletVersion": "v1.34.3"},
        }

    def report(self, assignments, name="a", *, age_s=0, **fields):
        self.reports.append(stored_report(name, assignments, at=time.time() - age_s, **fields))
        return self.reports[-1]["report"]

    def add_pod(self, name, *counts, created="2026-01-01T00:00:00Z", phase="Running", node="a", **fields):
        self.pods.append(pod := stored_pod(name, *counts, nodeName=node, **fields))
        pod["metadata"] |= {"uid": f"uid-{name}", "creationTimestamp": created}
        pod["status"] = {"phase": phase}

    def answer(self, path, query):
        def matches(item, term):
            field, _, value = term.partition("=")
            outer, inner = field.rstrip("!").split(".")
            return (item[outer][inner] == value) != field.endswith("!")

        def listed(items):
            """In pages of four, as a server may give fewer than were asked for."""
            terms = [term for term in query.get("fieldSelector", "").split(",") if term]
            found = [it for it in items if all(matches(it, term) for term in terms)]
            end = int(query.get("continue", 0)) + 4
            return {"metadata": {"continue": str(end) if found[end:] else ""}, "items": found[end - 4 : end]}

        resource, body = {
            "/apis/cpuwarden.io/v1/nodecpureports": lambda: ("nodecpureports", listed(self.reports)),
            "/api/v1/pods": lambda: ("pods", listed(self.pods)),
            "/api/v1/nodes": lambda: ("nodes", listed({"metadata": {"name": it}} for it in self.nodes)),
            "/api/v1/nodes/a": lambda: ("nodes", {"metadata": {"name": "a"}, "status": self.status}),
            "/api/v1/nodes/a/proxy/configz": lambda: ("nodes/proxy", {"kubeletconfig": self.kubelet}),
        }.get(path, lambda: (None, None))()
        if status := self.faults.get(resource, 404 if body is None else None):
            return status, {"message": f"status {status}{CLEAR_SCREEN}"}
        return 200, body


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    state = Cluster()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, body = state.answer(url.path, dict(parse_qsl(url.query)))
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        # Loading the system's authorities would take most of each command's time.
        options = {"insecure-skip-tls-verify": True}
        path = write_kubeconfig(tmp_path, f"http://127.0.0.1:{server.server_port}", **options)
        monkeypatch.setenv("KUBECONFIG", str(path))
        yield state
        server.shutdown()


def run(*arguments, pods=(), program="cpuwarden"):
    stream = "\n".join(map(json.dumps, pods))
    # With colour on, click leaves escape sequences in, as it does on a terminal.
    result = CliRunner().invoke(
        cpuwarden, arguments, input=stream, prog_name=program, catch_exceptions=False, color=True
    )
    assert CLEAR_SCREEN not in result.output
    return result


def document(*arguments, **options):
    result = run(*arguments, "-o", "json", **options)
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(result.stdout)


def refusal(*arguments, **options):
    result = run(*arguments, **options)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def plan(*pods, flags=()):
    return document("plan", "--node", "a", "-", *flags, pods=pods)


def fates(planned):
    return [step["reason"] or step["cpus"].get("app") for step in planned["steps"]]


def holding(node, **grants):
    pods = (PodAssignment.from_grants(f"uid-{name}", {"app": cpus(held)}) for name, held in grants.items())
    return node.changed(pods)


@pytest.fixture
def fleet(cluster):
    two = empty_node(N16, reserved="0,8", numa_policy=NumaPolicy.SINGLE_NUMA_NODE)
    cluster.report(place(place(two, guaranteed("a", 5)), guaranteed("b", 5)), "split")["group"] = "fast"
    degraded = {"kube-system/dns/app": f"shared{CLEAR_SCREEN}"}
    cluster.report(place(two, burstable("web", 11)), "busy", degraded=degraded)
    cluster.report(two, "silent", age_s=STALE_AFTER_S + 5)
    cluster.report(two, "future")["version"] = 2
    conditions = [Condition(kind, "why") for kind in ("nri-off", "nri-off", f"new{CLEAR_SCREEN}")]
    cluster.report(empty_node(N16, root="0-5"), "guarded", mode="guard", conditions=conditions)
    cluster.report(two, "observed", mode="observe")


def test_cluster_status_gives_modes_conditions_free_cpus_and_the_largest_pod(fleet):
    nodes = document("status", "--cluster")["nodes"]
    assert [(it["node"], it["state"], it["mode"], it["free"], it["largest"]) for it in nodes] == [
        ("busy", "degraded", "manage", 14, 3),
        ("future", "unreadable", "", 0, 0),
        ("guarded", "ok", "guard", 5, 5),
        ("observed", "ok", "observe", 0, 0),
        ("silent", "stale", "manage", 14, 7),
        ("split", "ok", "manage", 4, 2),
    ]
    assert nodes[0]["degraded"] == [
        {"pod": "kube-system/dns", "container": "app", "message": "shared\x1b[2J"}
    ]
    assert nodes[2]["conditions"][0] == {"id": "nri-off", "message": "why"}
    assert (nodes[5]["group"], nodes[5]["free_by_numa"]) == ("fast", {"0": 2, "1": 2})


def test_cluster_status_as_text_has_a_line_for_each_node_and_is_kubectls_default(fleet, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    lines = [" ".join(it.split()) for it in run("status", program="kubectl cpuwarden").stdout.splitlines()]
    assert "guarded ok guard - none 5 7 8 5 0 nri-off,new\\x1b[2J" in lines
    assert "observed ok observe - - - - - - -" in lines
    assert "split ok manage fast single-numa-node 4 2 2 2 0 -" in lines
    assert "busy: kube-system/dns/app: shared\\x1b[2J" in lines
    assert "delete nodecpureport/silent" in lines[-2]
    assert lines[-1].startswith("`kubectl cpuwarden status --node NAME`")


def test_cluster_status_names_the_nodes_that_have_no_report_if_it_may(cluster, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    cluster.report(empty_node())
    cluster.nodes = ["c", "a", "b"]
    states = [(it["node"], it["state"]) for it in document("status", "--cluster")["nodes"]]
    assert states == [("a", "ok"), ("b", "unreported"), ("c", "unreported")]
    *_, row, _, note = run("status", "--cluster").stdout.splitlines()
    assert (row.split(), note.startswith("unreported: ")) == (["c", "unreported", *"-" * 8], True)
    cluster.faults["nodes"] = 403
    assert [it["node"] for it in document("status", "--cluster")["nodes"]] == ["a"]
    assert "resources: [nodes], verbs: [list]" in run("status", "--cluster").stderr


@pytest.mark.parametrize(("minutes", "state"), [(29, "ok"), (31, "stale")])
def test_an_observer_is_stale_only_after_half_an_hour(cluster, minutes, state):
    cluster.report(empty_node(), mode="observe", age_s=60 * minutes)
    assert document("status", "--cluster")["nodes"][0]["state"] == state


@pytest.mark.parametrize(
    "heartbeat",
    ["9999-12-31T23:59:59-23:00", "0000-01-01T00:00:00Z", "0001-01-01T00:00:00+23:00", CLEAR_SCREEN],
)
def test_an_impossible_heartbeat_spoils_only_its_own_node(cluster, heartbeat):
    cluster.report(empty_node())
    cluster.report(empty_node(), "b")
    cluster.reports[0]["heartbeat"] = heartbeat
    assert [it["state"] for it in document("status", "--cluster")["nodes"]] == ["unreadable", "ok"]
    for command in ("status", "plan", "doctor"):
        assert "check the node's clock" in refusal(command, "--node", "a")


def test_node_status_draws_the_map_with_pod_names(cluster):
    conditions = [Condition("nri-off", f"switch it on{CLEAR_SCREEN}")]
    cluster.report(holding(empty_node(), db="3-4"), conditions=conditions)
    cluster.add_pod("db", 2)
    text = " ".join(run("status", "--node", "node/a").stdout.split())
    assert "3A 4A" in text and "A default/db/app 3-4" in text and "nri-off: switch it on" in text
    assert "default/db/app" in "".join(
        ElementTree.fromstring(run("status", "--node=a", "-osvg").stdout).itertext()
    )
    shown = document("status", "--node", "a")
    assert (shown["assignments"], shown["shared"]) == ({"default/db": {"app": "3-4"}}, "0-2,5-7")


@pytest.mark.parametrize(("mode", "held", "shared"), [("guard", "2,7", "0,3-6"), ("observe", "1-2", "0,3-7")])
def test_node_status_shows_a_correction_only_where_it_is_made(cluster, mode, held, shared):
    cluster.report(corrected_node(), mode=mode)
    shown = document("status", "--node", "a")
    assert ([*shown["assignments"].values()], shown["shared"]) == ([{"app": held}], shared)


def test_without_the_right_to_list_pods_the_map_has_uids(cluster):
    cluster.report(holding(empty_node(), db="3-4"))
    cluster.faults["pods"] = 403
    result = run("status", "--node", "a")
    assert "uid-db/app" in result.stdout and "resources: [pods], verbs: [list]" in result.stderr


def test_a_managed_node_is_planned_with_its_grants_and_the_agents_settings(cluster):
    cluster.report(holding(empty_node(min_shared_cpus=3), db="2-3"))
    cluster.add_pod("db", 2)
    planned = plan(manifest("new", 2), manifest("large", 2))
    assert (fates(planned), planned["guesses"]) == (["1,4", "UnexpectedAdmissionError"], [])
    assert planned["assignments"] == {"default/db": {"app": "2-3"}, "default/new": {"app": "1,4"}}


def test_an_agent_evicts_nobody_for_a_critical_pods_cpus(cluster):
    cluster.report(holding(empty_node(min_shared_cpus=5), db="1-3"))
    cluster.add_pod("db", 3)
    (step,) = plan(manifest("dns", 2, priorityClassName="system-node-critical"))["steps"]
    assert (step["admitted"], step["cpus"], step["preempted"]) == (True, {}, [])


@pytest.mark.parametrize("mode", ["guard", "observe"])
def test_beside_a_static_kubelet_it_is_the_kubelet_that_is_predicted(cluster, mode):
    """Unlike cpuwarden, it leaves an init container's spare CPUs with the pod."""
    cluster.kubelet = STATIC
    cluster.report(holding(empty_node(), db="2-3"), mode=mode)
    cluster.add_pod("db", 2)
    planned = plan(manifest("first", 1, init_cpu=2), manifest("second", 1))
    assert (fates(planned), planned["guesses"]) == (["1", "5"], [])


def test_the_kubelets_settings_come_from_configz(cluster):
    cluster.kubelet = STATIC | {"reservedSystemCPUs": "0-2", "memoryManagerPolicy": "Static"}
    cluster.report(empty_node(), mode="guard")
    planned = plan(manifest("new", 2))
    assert fates(planned) == ["3-4"] and "memory manager" in planned["steps"][0]["message"]


def test_an_observed_node_whose_policy_is_none_pins_nothing(cluster):
    cluster.report(empty_node(policy=CpuPolicy.NONE), mode="observe")
    (step,) = plan(manifest("new", 2))["steps"]
    assert (step["admitted"], step["cpus"]) == (True, {})


def test_a_kubelet_knows_nothing_of_corrections(cluster):
    cluster.kubelet = STATIC
    (holder,) = cluster.report(corrected_node(), mode="guard")["pods"].values()
    cluster.reports[0]["report"]["pods"] = {"uid-db": holder}
    cluster.add_pod("db", 2)
    planned = plan(manifest("small", 3), manifest("last", 2))
    assert fates(planned) == ["3-5", "6-7"]
    assert planned["guesses"] == [
        "the kubelet would grant default/last CPUs 7, which cannot hold, so the agent would replace them"
    ]


@pytest.mark.parametrize(
    ("allocatable", "reason"),
    [({"cpu": "6500m"}, "OutOfcpu"), ({"memory": "100Mi"}, "OutOfmemory"), ({"pods": "1"}, "OutOfpods")],
)
def test_shared_pods_count_against_what_the_node_says_is_allocatable(cluster, allocatable, reason):
    cluster.report(empty_node())
    cluster.add_pod("web", 5, burstable=True)
    cluster.add_pod("done", 5, burstable=True, phase="Succeeded")
    cluster.add_pod("elsewhere", 5, burstable=True, node="b")
    assert fates(plan(manifest("new", 2))) == ["1-2"]
    cluster.status["allocatable"] |= allocatable
    assert fates(plan(manifest("new", 2))) == [reason]


def test_a_pod_that_is_gone_frees_its_cpus_but_a_static_pod_needs_no_mirror(cluster):
    static = PodAssignment.from_grants("2c4bc3207016ef0940967ae9e6eb9f47", {"app": cpus("1")})
    cluster.report(holding(empty_node(), gone="2-3").changed([static]))
    assert fates(plan(manifest("new", 2))) == ["2-3"]


def test_a_running_pod_makes_way_for_its_namesake(cluster):
    cluster.report(holding(empty_node(), db="1-5"))
    cluster.add_pod("db", 5)
    steps = plan(manifest("db", 6))["steps"]
    assert [(it["action"], it["cpus"]) for it in steps] == [("remove", {}), ("add", {"app": "1-6"})]


@pytest.mark.parametrize("faults", [{}, {"nodecpureports": 404}])
def test_with_no_agent_the_grants_are_guessed_from_the_order_of_creation(cluster, faults):
    cluster.kubelet, cluster.faults = STATIC, faults
    assert "`lscpu -e --all` as --machine" in refusal("plan", "--node", "a")
    assert plan(manifest("new", 2), flags=["--machine", F8])["guesses"] == []
    cluster.add_pod("later", 1, created="2026-01-02T00:00:00Z")
    cluster.add_pod("sooner", 2)
    planned = plan(manifest("new", 2), flags=["--machine", F8])
    assert [it["app"] for it in planned["assignments"].values()] == ["1-2", "3", "4-5"]
    assert "no agent to report the CPUs of default/sooner, default/later" in planned["guesses"][0]
    assert "it has 8 CPUs, and --machine describes 4" in refusal("plan", "--node=a", "--machine=cores=4")


def test_each_other_guess_is_owned_up_to(cluster):
    cluster.kubelet, cluster.status["nodeInfo"]["kubeletVersion"] = STATIC, "v1.31.2"
    cluster.report(empty_node(), age_s=1000, conditions=[Condition("runtime-unreachable", "no socket")])
    cluster.add_pod("pending", 1, phase="Pending")
    result = run("plan", "--node", "a", "-", pods=[manifest("new", 2)])
    assert "exclusive on 2-3" in result.stdout
    guesses = [line for line in result.stderr.splitlines() if "the prediction is a guess" in line]
    causes = (
        "last reported at",
        "no socket",
        "yet to follow",
        "v1.31.2",
        "not reported the CPUs of default/pe",
    )
    assert all(cause in guess for cause, guess in zip(causes, guesses, strict=True))


@pytest.mark.parametrize("mode", ["guard", "manage"])
def test_an_agents_report_can_stand_in_for_configz(cluster, mode):
    cluster.report(empty_node(reserved="0-1"), mode=mode)
    cluster.faults["nodes/proxy"] = 403
    result = run("plan", "--node", "a", "-", pods=[manifest("new", 2)])
    assert "exclusive on 2-3" in result.stdout and "resources: [nodes/proxy], verbs: [get]" in result.stderr


@pytest.mark.parametrize(("status", "remedy"), [(403, "[nodes/proxy]"), (503, "reaches the kubelet")])
def test_an_observers_report_cannot(cluster, status, remedy):
    cluster.report(empty_node(), mode="observe")
    cluster.faults["nodes/proxy"] = status
    assert remedy in refusal("plan", "--node", "a")


def test_given_settings_stand_in_for_configz_where_no_report_can(cluster, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"kubeletconfig": STATIC | {"reservedSystemCPUs": "0-2"}})
    )
    cluster.faults["nodes/proxy"], config = 403, f"--config={tmp_path}/config.json"
    assert "settings with --config" in refusal("plan", "--node=a", "--machine", F8)
    assert fates(plan(manifest("new", 2), flags=["--machine", F8, config])) == ["3-4"]
    report = cluster.report(empty_node(), mode="observe")
    assert fates(plan(manifest("new", 2), flags=[config])) == ["3-4"]
    report["mode"] = "guard"
    assert "leave out --config" in refusal("plan", "--node=a", config)


def test_a_server_that_says_to_ask_again_is_asked_again_but_not_for_ever(cluster, monkeypatch):
    cluster.faults["nodecpureports"], pauses = 429, []
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert "status 429" in refusal("status", "--cluster") and pauses == [1] * 9
    monkeypatch.setattr(time, "sleep", lambda seconds: cluster.faults.clear())
    assert document("status", "--cluster") == {"nodes": []}


def test_every_missing_right_gets_its_rule(cluster):
    cluster.faults = dict.fromkeys(["nodes", "pods", "nodecpureports"], 403)
    rules = [
        yaml.safe_load("{" + it.partition("}")[0] + "}") for it in refusal("plan", "--node=a").split("{")[1:]
    ]
    assert rules == [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
        {"apiGroups": ["cpuwarden.io"], "resources": ["nodecpureports"], "verbs": ["list"]},
    ]


@pytest.mark.parametrize("command", ["status", "plan", "doctor"])
def test_an_unknown_node_a_node_without_an_agent_and_a_missing_kind_are_told_apart(cluster, command):
    assert "cannot read node b: status 404\\x1b[2J; check the name" in refusal(command, "--node", "b")
    assert "no agent reports on node a" in refusal(command, "--node", "a")
    assert "is not a node's name" in refusal(command, "--node", "../pods,a=b")
    assert "the name is empty" in refusal(command, "--node", "")
    cluster.faults["nodecpureports"] = 404
    assert "that kind is missing; install the chart" in refusal(command, "--node", "a")


def test_doctor_gives_the_published_findings_even_a_later_releases(cluster):
    later = FINDING | {"id": f"new{CLEAR_SCREEN}", "severity": "grave", "remedy": f"Run:\n{CLEAR_SCREEN}"}
    skipped = [{"id": f"other{CLEAR_SCREEN}", "reason": CLEAR_SCREEN}]
    output = {"findings": [FINDING | {"severity": "error"}, later], "skipped": skipped}
    cluster.report(
        empty_node(), age_s=1000, examination=describe_examination(json.dumps(output).encode(), NOW)
    )
    result = run("doctor", "--node", "a")
    assert result.exit_code == 1 and "1 error, 1 warning, 1 check skipped" in result.stdout
    assert "the findings may be out of date: no report since" in result.stderr
    shown = document("doctor", "--node", "a")
    assert (shown["findings"][0], shown["examined_at"]) == (output["findings"][0], "2027-01-15T08:00:00Z")


def test_doctor_tells_of_a_condition_that_is_newer_than_the_findings(cluster):
    known = FINDING | {"id": "agent-condition", "message": "cpuwarden reports the condition nri-off."}
    examination = describe_examination(json.dumps({"findings": [known]}).encode(), NOW)
    conditions = [Condition("nri-off", "off"), Condition("pools-stale", "why")]
    cluster.report(empty_node(), examination=examination, conditions=conditions)
    assert (
        run("doctor", "--node=a").stderr == "warning: the agent now reports the condition pools-stale: why\n"
    )


@pytest.mark.parametrize(
    ("examination", "complaint"),
    [(None, "yet to examine"), (failed_examination("no /proc", NOW), "could not examine node a: no /proc")],
)
def test_no_findings_never_reads_as_a_sound_node(cluster, examination, complaint):
    cluster.report(empty_node(), examination=examination)
    assert complaint in refusal("doctor", "--node", "a")


def test_a_report_of_the_released_agent_serves_all_but_doctor(cluster):
    cluster.reports.append(json.loads((CHECKOUT / "tests/cluster/report_version_1.json").read_text()))
    cluster.status["allocatable"]["cpu"] = "14"
    cluster.add_pod("held", 5)
    cluster.pods[0]["metadata"]["uid"] = "held-0"
    assert [it["mode"] for it in document("status", "--cluster")["nodes"]] == ["manage"]
    assert document("status", "--node", "a")["assignments"]["default/held"] == {"app": "1-5"}
    assert fates(plan(manifest("new", 3))) == ["13-15"]
    assert "publishes no findings; upgrade it" in refusal("doctor", "--node", "a")


def test_context_and_kubeconfig_stand_on_either_side_of_the_command(cluster, tmp_path, monkeypatch):
    path = tmp_path / "kubeconfig"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"current-context": "elsewhere"}))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    flags = [f"--kubeconfig={path}", "--context=here"]
    for split in range(3):
        assert document(*flags[:split], "status", "--cluster", *flags[split:]) == {"nodes": []}
    assert "no entry named 'elsewhere'" in refusal(flags[0], "status", "--cluster")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--context=prod release", "release takes no --context"),
        ("--context=prod doctor", "leave out --context"),
        ("plan --context=prod", "leave out --context"),
        ("status --context=prod", "leave out --context"),
        ("status --node=a --cluster", "leave out --cluster"),
        ("status --node=a --watch", "--watch draws this host's"),
        ("status --node=a -o checkpoint", "on the node itself"),
        ("plan --node=a --group=x --like-kubelet", "leave out --group and --like-kubelet"),
        ("doctor --node=a --machine=cores=4", "leave out --machine"),
    ],
)
def test_a_flag_is_never_passed_over(cluster, monkeypatch, arguments, complaint):
    monkeypatch.setattr("cpuwarden.cli.release.release_node", pytest.fail)
    assert complaint in refusal(*arguments.split())


def test_as_a_plugin_it_has_that_name_and_does_not_take_the_users_host_for_a_node(tmp_path):
    scripts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts["kubectl-cpuwarden"].split(":")
    (tmp_path / "kubectl-cpuwarden").write_text(f"from {module} import {function}\n{function}()")
    done = subprocess.run(
        [sys.executable, tmp_path / "kubectl-cpuwarden", "plan"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "Usage: kubectl cpuwarden plan" in done.stderr and "name a node with --node" in done.stderr
