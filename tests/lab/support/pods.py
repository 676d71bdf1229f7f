"""Pods for the real kubelet, whose containers record what their first instruction saw."""

from pathlib import Path

from lab.busybox_image import IMAGE
from tests.lab.support.containerd import find_container, running_containers
from tests.lab.support.guest import replace_file
from tests.lab.support.waiting import wait_for

MANIFESTS = Path("/etc/kubernetes/manifests")
RECORDS = Path("/run/records")

# Built-ins only, so that it is the container's first process which reads its own mask.
RECORD_OWN_CPUS = """
while read -r key value; do [ "$key" = Cpus_allowed_list: ] && cpus=$value; done </proc/self/status
"""
RECORD_NEIGHBOURS = """
grep -s Cpus_allowed_list /host/proc/[0-9]*/status >$record.masks
"""
REPORT = """
echo $cpus >>$record
"""
# It reports last, so that a container which counts as started makes no more processes.
REPORT_AND_STAY = f"""
trap exit TERM
sleep infinity &
{REPORT}
wait
"""


def guaranteed(cpus):
    return {"limits": {"cpu": str(cpus), "memory": "64Mi"}}


def burstable(cpus="100m"):
    return {"requests": {"cpu": str(cpus)}}


def container(name="app", resources=None, *, script="", stay=True, watch_neighbours=False, **fields):
    """`script` runs before the container counts as started. Other keywords are fields of the container."""
    steps = [f"record=/records/$POD.{name}", RECORD_OWN_CPUS]
    steps += [RECORD_NEIGHBOURS if watch_neighbours else "", script, REPORT_AND_STAY if stay else REPORT]
    mounts = [{"name": "records", "mountPath": "/records"}]
    if watch_neighbours:
        mounts.append({"name": "proc", "mountPath": "/host/proc", "readOnly": True})
    return {
        "name": name,
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", "\n".join(steps)],
        "resources": resources or {},
        "volumeMounts": mounts,
        **fields,
    }


def pod(name, *containers, annotations=None, namespace="default", **spec):
    """With no containers given, one BestEffort container named app. Other keywords are fields of the spec."""
    RECORDS.mkdir(exist_ok=True)
    spec = {
        "automountServiceAccountToken": False,
        "containers": list(containers) or [container()],
        "hostNetwork": True,
        "terminationGracePeriodSeconds": 1,
        "volumes": [
            {"name": "records", "hostPath": {"path": str(RECORDS)}},
            {"name": "proc", "hostPath": {"path": "/proc"}},
        ],
        **spec,
    }
    for each in [*spec.get("initContainers", []), *spec["containers"]]:
        each["env"] = [*each.get("env", []), {"name": "POD", "value": name}]
    metadata = {"name": name, "namespace": namespace, "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def pinned_pod(name, cpus, **options):
    return pod(name, container(resources=guaranteed(cpus)), **options)


def add_pods(*pods):
    """Makes them static pods, and does not wait."""
    for each in pods:
        replace_file(MANIFESTS / f"{each['metadata']['name']}.json", each)


def start_pods(*pods):
    add_pods(*pods)
    for each in pods:
        for member in each["spec"]["containers"]:
            started(each["metadata"]["name"], member["name"])


def remove_pods(*names):
    """Waits until nothing of them runs."""
    for name in names:
        (MANIFESTS / f"{name}.json").unlink()
    wait_for(lambda: all(each.pod not in names for each in running_containers()), f"the end of {names}")
    for name in names:
        for record in RECORDS.glob(f"{name}.*"):
            record.unlink()


def started(pod_name, name="app", *, times=1, timeout=180):
    """The running container, once it has started that many times."""

    def running():
        return len(first_cpus(pod_name, name)) >= times and find_container(pod_name, name)

    return wait_for(running, f"start {times} of {pod_name}/{name}", timeout)


def first_cpus(pod_name, name="app"):
    """For each start of the container so far, the CPUs that its first instruction was allowed."""
    record = RECORDS / f"{pod_name}.{name}"
    return record.read_text().split() if record.exists() else []


def neighbours_at_start(pod_name, name="app"):
    """The CPUs of every process, by pid, as the first command of a `watch_neighbours` container saw them."""
    lines = (RECORDS / f"{pod_name}.{name}.masks").read_text().splitlines()
    return {int(line.removeprefix("/host/proc/").partition("/")[0]): line.split()[-1] for line in lines}
