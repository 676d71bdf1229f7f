"""The chart, with our image, real controllers, the real scheduler and RBAC enforced.

The tests are two stories, beside a static kubelet and then beside one whose policy is none, and run in order.
The first follows docs/quickstart.md, whose commands it takes from that page.
"""

import http.client
import json
import re
import socket
from contextlib import closing, suppress
from pathlib import Path

import pytest

from lab import agent_image
from lab.layout import CHECKOUT, NEEDS, OUT
from tests.lab.support.agent import STATE_DIR, Agent
from tests.lab.support.api_server import CERTIFICATE, NODE_NAME, PODS, ApiServer
from tests.lab.support.containerd import Containerd, find_container, import_image, running_containers
from tests.lab.support.daemon import NODE_ADDRESS, Daemon
from tests.lab.support.guest import new_log, replace_file, sh
from tests.lab.support.host_masks import HOST_UNITS, irq_masks, irqs_on, unit_cpus
from tests.lab.support.kernel import allowed_cpus, cgroup_folder, cpu_ids, cpu_quota_us
from tests.lab.support.kubelet import CHECKPOINT, Kubelet
from tests.lab.support.node import cpus_of_all_but
from tests.lab.support.pods import (
    container,
    first_cpus,
    guaranteed,
    neighbours_at_start,
    pinned_pod,
    pod,
    started,
)
from tests.lab.support.quickstart import CLIENT_SETTINGS, Reader, steps
from tests.lab.support.waiting import wait_for, wait_for_value
from tests.lab.support.watching import nothing_moves

OPTIONS = {"alone": True, "full": True, "needs": ["agent_image", "helm"], "timeout_s": 1200}
pytestmark = pytest.mark.lab("v2-systemd", "v1-systemd", "containerd2", "crun", **OPTIONS)
guarding = pytest.mark.lab("v2-systemd", **OPTIONS)

CHART = CHECKOUT / "charts/cpuwarden"
TAINT = {"key": "cpuwarden/not-ready", "effect": "NoSchedule"}
NODE = f"/api/v1/nodes/{NODE_NAME}"
REPORTS = "/apis/cpuwarden.io/v1/nodecpureports"
OURS = "/api/v1/namespaces/cpuwarden"
MERGE = "application/merge-patch+json"
CONTROLLERS = ("daemonset", "job", "garbage-collector", "serviceaccount", "root-ca-certificate-publisher")
CRITICAL = ["system-node-critical", "system-cluster-critical"]
# As on GKE, a namespace needs a quota for critical pods.
QUOTA_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "ResourceQuotaConfiguration",
    "limitedResources": [
        {
            "resource": "pods",
            "matchScopes": [{"scopeName": "PriorityClass", "operator": "In", "values": CRITICAL}],
        }
    ],
}
QUIET = {"name": "quiet", "nodeSelector": {"pool": "quiet"}, "settings": {"isolateHost": True}}
MANAGED = {"settings": {"mode": "auto"}, "nodeGroups": [QUIET]}


class AgentInPod(Agent):
    """Never started: it only asks the pod's agent."""

    def status(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(STATE_DIR / "cpuwarden.sock"))
            with connection.makefile() as answer:
                return json.load(answer)["status"]


agent = AgentInPod()


@pytest.fixture(scope="module")
def api():
    admission = Path("/run/admission.json")
    plugins = [{"name": "ResourceQuota", "configuration": QUOTA_ADMISSION}]
    kind = {"apiVersion": QUOTA_ADMISSION["apiVersion"], "kind": "AdmissionConfiguration"}
    replace_file(admission, kind | {"plugins": plugins})
    flags = [f"--admission-control-config-file={admission}", "--kubelet-preferred-address-types=InternalIP"]
    server = ApiServer(*flags).launch()
    Containerd().start()
    import_image(NEEDS / "agent_image" / agent_image.ARCHIVE)
    server.wait_until_ready(600)
    options = [f"--kubeconfig={server.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    names = ",".join(f"{name}-controller" for name in CONTROLLERS)
    controllers = [f"--controllers={names}", f"--root-ca-file={CERTIFICATE}"]
    Daemon("controllers", "kube-controller-manager", *options, *controllers).launch()
    Daemon("scheduler", "kube-scheduler", *options).launch()
    return server


@pytest.fixture(scope="module")
def kubelet(api):
    return Kubelet(f"--kubeconfig={api.kubeconfig}", registerWithTaints=[TAINT], podLogsDir=f"{OUT}/pods")


@pytest.fixture(scope="module")
def reader(api):
    return Reader(api.kubeconfig)


@pytest.fixture(scope="module")
def stock(api):
    """What the node is like before anything is installed."""
    return traces()


def traces():
    return {
        "interrupts": irq_masks(),
        "units": {unit: unit_cpus(unit) for unit in (*HOST_UNITS, "kubepods-besteffort.slice")},
        "partitions": [it for it in cgroup_folder().rglob("cpuset.cpus.exclusive") if it.read_text().strip()],
        "process 1": allowed_cpus(1),
        "files": [path for top in ("/etc", "/run", "/var/lib") for path in Path(top).glob("*cpuwarden*")],
    }


def start_kubelet(api, kubelet, policy):
    if kubelet.is_alive():
        kubelet.stop()
        CHECKPOINT.unlink()
    kubelet.settings["cpuManagerPolicy"] = policy
    kubelet.start()
    wait_for(lambda: api.request("GET", "/api/v1/nodes")["items"], "the node's registration", 180, 2)


def helm(api, *arguments):
    options = [f"--kubeconfig={api.kubeconfig}", "--namespace=cpuwarden", "--timeout=10m"]
    return sh(NEEDS / "helm/helm", *arguments, *options, timeout=700, env=CLIENT_SETTINGS)


def deploy(api, verb, *options, **values):
    replace_file(file := Path("/run/values.json"), values)
    repository, _, tag = agent_image.IMAGE.partition(":")
    image = f"--set=image.repository={repository},image.tag={tag}"
    helm(api, verb, "cpuwarden", CHART, image, f"--values={file}", "--disable-openapi-validation", *options)


def upgrade(api, *options, **values):
    """With values that change the agent's pod. Waits for the new one."""
    old = wait_for(lambda: ready_pod(api, "cpuwarden-agent"), "the agent's pod", 400, 3)["metadata"]["name"]
    deploy(api, "upgrade", *options, **values)

    def successor():
        ready = ready_pod(api, "cpuwarden-agent")
        return ready and ready["metadata"]["name"] != old

    wait_for(successor, "the new agent's pod", 400, 3)


def wait_until_uninstalled(api):
    wait_for_value(lambda: api.request("GET", f"{OURS}/pods")["items"], [], 180, 2)
    wait_for(lambda: {it.pod for it in running_containers()} <= set(workload_names(api)), "our pods' end")
    rbac = [
        f"/apis/rbac.authorization.k8s.io/v1/{it}"
        for it in ("clusterroles", "clusterrolebindings", "rolebindings")
    ]
    paths = [*rbac, "/apis/scheduling.k8s.io/v1/priorityclasses", "/apis/batch/v1/jobs", "/apis"]
    wait_for_value(
        lambda: [it for it in paths if "cpuwarden" in json.dumps(api.request("GET", it))], [], 120, 2
    )
    wait_for(
        lambda: "cpuwarden-" not in json.dumps(api.request("GET", f"{OURS}/serviceaccounts")), "no account"
    )


def workload_names(api):
    return [each["metadata"]["name"] for each in api.request("GET", PODS)["items"]]


def label(api, key, value):
    api.request("PATCH", NODE, {"metadata": {"labels": {key: value}}}, MERGE)


def agents_container(api):
    own = wait_for(lambda: ready_pod(api, "cpuwarden-agent"), "the agent's pod", 400, 3)
    return find_container(own["metadata"]["name"], "agent")


def doctors_errors(api):
    report = json.loads(agents_container(api).shell("cpuwarden doctor -o json || true"))
    replace_file(new_log("doctor"), report)
    assert not {"driver-mismatch", "nri-disabled"} & {
        it["id"] for it in report["findings"] + report["skipped"]
    }
    return [each for each in report["findings"] if each["severity"] == "error"]


def http_status(address, route):
    connection = http.client.HTTPConnection(address, 9844, timeout=30)
    with closing(connection), suppress(ConnectionRefusedError):
        connection.request("GET", route)
        return connection.getresponse().status
    return None


def ready_pod(api, app):
    listed = api.request("GET", f"{OURS}/pods?labelSelector=app.kubernetes.io/name={app}")
    for each in listed["items"]:
        if any(
            it["type"] == "Ready" and it["status"] == "True" for it in each["status"].get("conditions", [])
        ):
            return each
    return None


def resize(api, name, cpus):
    api.resize(name, guaranteed(cpus))

    def applied():
        return api.pod_status(name)["containerStatuses"][0]["resources"]["requests"]

    wait_for_value(lambda: applied()["cpu"], str(cpus), timeout=180, interval=2)


def wait_until_untainted(api):
    wait_for(lambda: TAINT not in api.request("GET", NODE)["spec"].get("taints", []), "no taint", 300, 3)


@guarding
def test_the_quick_start_installs_beside_a_static_kubelet_and_moves_nothing(api, kubelet, stock, reader):
    # For `kubectl exec`.
    kubelet.settings |= {"enableServer": True, "address": NODE_ADDRESS}
    start_kubelet(api, kubelet, "static")
    api.create_pod(pinned_pod("old", 2))
    started("old")
    api.create_pod(pod("web"))
    with nothing_moves(only=[started("old"), started("web")]):
        reader.follow(2)
        wait_until_untainted(api)
    assert (agent.status()["mode"], started("old").cpus, started("web").cpus) == ("guard", "1-2", "0,3-7")
    api.delete_pods("old")


@guarding
def test_the_quick_starts_pod_has_the_cpus_that_it_prints_to_itself(reader):
    (printed,) = reader.follow(3)
    assert printed.split()[-1] == find_container("db").cpus == "1-2"
    wait_for_value(lambda: cpus_of_all_but("db/app", "db/(pause)"), {"0,3-7"})


@guarding
def test_the_quick_starts_doctor_finds_no_error_and_measures_the_pod(reader):
    _, measured = reader.follow(4)
    assert "default/db/app on CPUs 1-2, for 10 s" in measured
    assert "Host processes may run" in measured and "Interrupts may run" in measured


@guarding
def test_a_new_pinned_pod_is_guarded(api):
    api.create_pod(pod("new", container(resources=guaranteed(1), watch_neighbours=True)))
    new = started("new")
    masks = neighbours_at_start("new")
    assert (first_cpus("new"), masks[started("web").pid]) == (["3"], "0,4-7")
    assert [it for it in running_containers() if it != new and 3 in cpu_ids(masks[it.pid])] == []
    assert new.shell("cat $CPUWARDEN_CPUS_FILE") == "3"


@guarding
def test_the_quick_starts_label_moves_the_host_away_with_no_restart(api, stock, reader):
    own = agents_container(api)
    assert irq_masks() == stock["interrupts"]
    reader.follow(5)
    wait_for_value(lambda: agent.status()["group"], "quiet", 240, 3)
    wait_for_value(lambda: allowed_cpus(1), "0,4-7")
    wait_for_value(lambda: irqs_on({1, 2, 3}), [], interval=2)
    wait_for(lambda: traces()["partitions"], "a partition", interval=2)
    assert agents_container(api) == own
    assert own.shell("test -w /sys/devices/system/cpu/cpu1/power/pm_qos_resume_latency_us && echo yes")


@guarding
def test_an_upgrade_releases_nothing_and_the_network_gets_only_metrics_and_probes(api):
    assert [http_status("127.0.0.1", route) for route in ("/metrics", "/status")] == [200, 404]
    assert http_status(NODE_ADDRESS, "/metrics") is None
    group = QUIET | {"settings": {"isolateHost": True, "isolateIRQs": True}}
    with nothing_moves(only=[it for it in running_containers() if it.pod in ("db", "web", "new")]):
        upgrade(api, nodeGroups=[group], metrics={"expose": True}, priorityClassName=CRITICAL[0])
    routes = ("/metrics", "/readyz", "/status", "/api/v2.0/machine")
    assert [http_status(NODE_ADDRESS, route) for route in routes] == [200, 200, 404, 404]
    assert allowed_cpus(1) == "0,4-7"


@guarding
def test_doctor_in_the_agents_pod_finds_no_error_on_a_guarded_node(api):
    assert doctors_errors(api) == []


@guarding
def test_the_quick_starts_uninstall_leaves_a_guarded_node_as_it_was(api, stock, reader):
    new = started("new")
    with nothing_moves(only=[find_container("db"), started("web"), new]):
        reader.follow(6)
        wait_until_uninstalled(api)
    wait_for_value(traces, stock, interval=2)
    assert new.shell("cat $CPUWARDEN_CPUS_FILE") == "3"
    label(api, "pool", None)
    api.request("DELETE", f"{PODS}/db?gracePeriodSeconds=1")
    api.delete_pods("web", "new")
    wait_for_value(lambda: list(Path("/var/lib/kubelet/pods").iterdir()), [])


@guarding
def test_the_quick_start_was_followed_to_its_end_and_its_samples_are_what_was_printed(reader):
    def words(text):
        """Without what differs from run to run: the end of a pod's name, and an age."""
        return " ".join(re.sub(r"(?<=cpuwarden-agent-)\w+|\b\d+[ms]\w*", "*", text).split())

    # The first is `make image`, which ran on the host.
    assert [1, *reader.printed] == list(steps())
    assert reader.samples
    for sample, printed in reader.samples:
        assert words(sample) in words(printed)


def test_an_install_changes_nothing_on_a_node_whose_policy_is_none(api, kubelet, stock):
    start_kubelet(api, kubelet, "none")
    api.request("PATCH", NODE, {"spec": {"taints": [TAINT]}}, MERGE)
    api.create_pod(pinned_pod("earlier", 2))
    earlier = started("earlier")
    with nothing_moves():
        deploy(api, "install", "--create-namespace")
        wait_until_untainted(api)
        api.create_pod(pinned_pod("later", 1))
        later = started("later")
    assert agent.status()["mode"] == "observe"
    assert cpus_of_all_but() == {"0-7"}
    assert (earlier.quota_us, later.quota_us) == (200_000, 100_000)
    assert agent.metric("cpuwarden_kernel_writes_total") == 0
    api.delete_pods("earlier", "later")


def test_under_mode_auto_a_pod_waits_behind_the_taint_and_then_starts_pinned(api):
    api.request("PATCH", NODE, {"spec": {"taints": [TAINT]}}, MERGE)
    deploy(api, "upgrade", **MANAGED)
    api.request("POST", PODS, pinned_pod("pinned", 2))
    conditions = wait_for(lambda: api.pod_status("pinned").get("conditions"), "the scheduler", 180, 2)
    assert "untolerated taint" in conditions[0]["message"]
    # The next agent finds the node as a new one is: tainted, with a pod waiting.
    api.request("DELETE", f"{OURS}/pods")
    wait_until_untainted(api)
    pinned = started("pinned")
    assert first_cpus("pinned") == ["1-2"]
    assert pinned.quota_us is None
    wait_for_value(lambda: cpu_quota_us(pinned.pod_cgroup("cpu")), None)
    assert pinned.shell("echo $CPUWARDEN_CPUS; cat $CPUWARDEN_CPUS_FILE").split() == ["1-2", "1-2"]


def test_the_agents_own_pod_is_ready_burstable_and_off_the_exclusive_cpus(api, guest):
    own = wait_for(lambda: ready_pod(api, "cpuwarden-agent"), "the agent's pod", interval=3)
    assert (own["status"]["qosClass"], own["status"]["containerStatuses"][0]["restartCount"]) == (
        "Burstable",
        0,
    )
    assert {each.cpus for each in running_containers() if each.pod == own["metadata"]["name"]} == {"0,3-7"}
    status = agent.status()
    assert status["runtime"] == "nri"
    notes = [note for note in status["notes"] if "isolateHost" not in note]
    assert ["cgroup v1 has no cpuset partitions" in note for note in notes] == [True] * (guest.cgroup == "v1")


def test_doctor_in_the_agents_pod_finds_no_error_on_a_managed_node(api):
    assert doctors_errors(api) == []


def test_its_role_lets_it_record_events_and_publish_its_report(api):
    assert "1-2" in wait_for(lambda: api.events("pinned").get("CPUsGranted"), "the grant's Event", interval=2)
    wait_for(lambda: api.request("GET", REPORTS)["items"], "the node's report", interval=2)


def test_a_resize_through_the_api_server_restarts_nothing(api):
    pinned = started("pinned")
    for cpus, expected in [(4, "1-4"), (2, "1-2")]:
        resize(api, "pinned", cpus)
        assert (pinned.cpus, pinned.shell("cat $CPUWARDEN_CPUS_FILE")) == (expected, expected)
        assert pinned.quota_us is None
        wait_for_value(lambda: cpu_quota_us(pinned.pod_cgroup("cpu")), None)
    assert started("pinned") == pinned


def test_a_refusal_fails_the_creation_and_is_an_event(api):
    api.create_pod(pod("odd", container(resources=guaranteed(1)), annotations={"cpuwarden/smt": "sideways"}))
    wait_for(lambda: {"CPUsRefused", "Failed"} <= api.events("odd").keys(), "the refusal's Events", 180, 3)
    said = api.events("odd")
    assert "whole-cores" in said["CPUsRefused"]
    assert "cpuwarden: InvalidAnnotation" in said["Failed"]
    assert first_cpus("odd") == []
    api.request("DELETE", f"{PODS}/odd?gracePeriodSeconds=0")


def test_an_upgrade_moves_nothing_and_the_workloads_cpus_file_stays_live(api):
    """These values also take `privileged` away. The guest has no SELinux to heed their label."""
    pinned = started("pinned")
    with nothing_moves(only=[it for it in running_containers() if it.pod == "pinned"]):
        upgrade(api, f"--values={CHART}/distributions/bottlerocket.yaml", **MANAGED)
    # On cgroup v1 the new agent clears this flag on the cgroups of its own pod, which are new too.
    flags = cgroup_folder(agents_container(api).pod_cgroup()).rglob("cpuset.sched_load_balance")
    assert agent.metric("cpuwarden_kernel_writes_total") == sum(it.read_text() == "0\n" for it in flags)
    resize(api, "pinned", 3)
    assert (pinned.cpus, pinned.shell("cat $CPUWARDEN_CPUS_FILE")) == ("1-3", "1-3")


def test_a_label_switches_on_a_managed_nodes_group(api):
    own = agents_container(api)
    assert agent.status()["group"] is None
    label(api, "pool", "quiet")
    wait_for_value(lambda: agent.status()["group"], "quiet", interval=2)
    wait_for_value(lambda: allowed_cpus(1), "0,4-7")
    wait_for_value(lambda: agent.status()["conditions"], [], interval=2)
    assert agents_container(api) == own


def test_the_release_label_replaces_the_agent_and_undoes_its_work(api):
    pinned = started("pinned")
    label(api, "cpuwarden/release", "true")
    wait_for(lambda: ready_pod(api, "cpuwarden-release"), "the release", 400, 3)
    assert (pinned.cpus, cpu_quota_us(pinned.pod_cgroup("cpu")), allowed_cpus(1)) == ("0-7", 300_000, "0-7")
    assert agent.get("/healthz") is None
    assert api.request("GET", REPORTS)["items"] == []


def test_an_uninstall_leaves_a_managed_node_as_it_was(api, stock):
    pinned = started("pinned")
    deploy(api, "upgrade", **MANAGED)
    label(api, "cpuwarden/release", None)
    wait_for_value(lambda: (pinned.cpus, pinned.quota_us, allowed_cpus(1)), ("1-3", None, "0,4-7"), 400, 2)
    helm(api, "uninstall", "cpuwarden")
    wait_until_uninstalled(api)
    assert started("pinned") == pinned
    assert cpus_of_all_but() == {"0-7"}
    assert (pinned.quota_us, cpu_quota_us(pinned.pod_cgroup("cpu"))) == (300_000, 300_000)
    wait_for_value(traces, stock, interval=2)
    assert pinned.shell("cat $CPUWARDEN_CPUS_FILE") == ""
