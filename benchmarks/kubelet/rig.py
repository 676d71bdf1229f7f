"""One real kubelet in a sandbox, with no API server. `run_sealed` runs this module as its process 1."""

import asyncio
import http.client
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.admission import machine
from benchmarks.kubelet import sandbox
from benchmarks.kubelet.hardware import show_machine
from benchmarks.kubelet.idle_runtime import serve_idle_runtime
from benchmarks.kubelet.sandbox import SCRATCH, write_file

_PATIENCE_S = 300
_METRIC = "kubelet_topology_manager_admission_duration_ms"
_METRICS_PORT = 10255
_CHECKPOINT = Path("/var/lib/kubelet/cpu_manager_state")
_LOG = Path("/var/log/kubelet.log")
_MANIFESTS = SCRATCH / "manifests"
_RUNTIME_SOCKET = SCRATCH / "cri.sock"
_HANDS_OFF = {
    "address": "127.0.0.1",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "containerRuntimeEndpoint": f"unix://{_RUNTIME_SOCKET}",
    "enableServer": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "0%"},
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "readOnlyPort": _METRICS_PORT,
    "staticPodPath": str(_MANIFESTS),
    "volumePluginDir": str(SCRATCH / "plugins"),
}


@dataclass(frozen=True)
class Trial:
    numa_nodes: int
    config: dict[str, Any]
    pods: list[dict[str, Any]]


@dataclass(frozen=True)
class Admitted:
    milliseconds: float
    cpus: str


def run_sealed(kubelet: Path, trial: Trial) -> list[Admitted]:
    done = subprocess.run(
        [*sandbox.UNSHARE, sys.executable, "-m", __name__, kubelet],
        input=msgspec.json.encode((sandbox.own_namespaces(), trial)),
        stdout=subprocess.PIPE,
    )
    if done.returncode != 0:
        raise SystemExit(f"the kubelet's trial on {trial.numa_nodes} NUMA nodes failed")
    return msgspec.json.decode(done.stdout, type=list[Admitted])


class _Kubelet:
    """It ends with this process, as everything in the namespace does."""

    def __init__(self, program: str, config: dict[str, Any]) -> None:
        _MANIFESTS.mkdir()
        write_file(SCRATCH / "config.json", json.dumps({**config, **_HANDS_OFF}))
        command = [program, f"--config={SCRATCH}/config.json", "--hostname-override=rig"]
        with _LOG.open("w") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._wait_for(lambda: "Starting Kubelet Plugin Manager" in _LOG.read_text(), "start")

    def admit(self, pod: dict[str, Any]) -> Admitted:
        before, earlier_grants = _admission_totals(), _grants()
        write_file(SCRATCH / "draft", json.dumps(pod))
        (SCRATCH / "draft").rename(_MANIFESTS / f"{pod['metadata']['name']}.json")
        # Serving metrics takes CPU time, so they are not asked for while it may still be searching.
        self._wait_for(lambda: _grants() != earlier_grants, "grant CPUs")
        self._wait_for(lambda: _admission_totals()["count"] == before["count"] + 1, "count one admission")
        (cpus,) = _grants() - earlier_grants
        return Admitted(_admission_totals()["sum"] - before["sum"], cpus)

    def _wait_for(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{_LOG.read_text()[-4000:]}\nthe kubelet did not {what}")
            time.sleep(0.1)


def _grants() -> set[str]:
    return {
        containers["app"] for containers in json.loads(_CHECKPOINT.read_text()).get("entries", {}).values()
    }


def _admission_totals() -> dict[str, float]:
    connection = http.client.HTTPConnection("127.0.0.1", _METRICS_PORT, timeout=_PATIENCE_S)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    values = dict(line.rsplit(" ", 1) for line in lines if line.startswith(_METRIC))
    return {total: float(values[f"{_METRIC}_{total}"]) for total in ("count", "sum")}


async def _run_trial(program: str, trial: Trial) -> list[Admitted]:
    runtime = await serve_idle_runtime(str(_RUNTIME_SOCKET))
    try:
        kubelet = await asyncio.to_thread(_Kubelet, program, trial.config)
        return [await asyncio.to_thread(kubelet.admit, pod) for pod in trial.pods]
    finally:
        runtime.close()


def _main() -> None:
    outside, trial = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[dict[str, str], Trial])
    sandbox.seal(outside)
    show_machine(machine(trial.numa_nodes))
    sandbox.require_sealed(outside)
    sys.stdout.buffer.write(msgspec.json.encode(asyncio.run(_run_trial(sys.argv[1], trial))))


if __name__ == "__main__":
    _main()
