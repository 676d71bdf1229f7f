"""CPU time of whole `cpuwarden plan -o json` commands: one pod, and watch streams of two lengths.

Bytecode is cached, as it is in an installed package. A figure is the median of several runs.
"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ONE_POD_TARGET_MS = 200
RATIO_TARGET = 12

MACHINE = "sockets=2,cores=32,threads=2,numa=8,l3=16"
CONFIG = """
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cpuManagerPolicy: static
topologyManagerPolicy: best-effort
reservedSystemCPUs: "0"
"""
ONE_POD = """
apiVersion: v1
kind: Pod
metadata: {name: db}
spec:
  containers:
  - {name: db, image: db, resources: {limits: {cpu: 4, memory: 1Gi}}}
"""
LIVE_PODS = 50


def watch_events(count: int) -> Iterator[dict[str, object]]:
    """Pods come and go on a node that stays nearly full, so that some are refused."""
    chance = random.Random(0)
    live: list[dict[str, object]] = []
    for number in range(count):
        if len(live) >= LIVE_PODS:
            yield {"type": "DELETED", "object": live.pop(chance.randrange(len(live)))}
            continue
        limits = {"cpu": chance.choice(["250m", "1", "2", "3", "4", "8"]), "memory": "64Mi"}
        spec = {"containers": [{"name": "app", "resources": {"limits": limits}}]}
        live.append({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{number}"}, "spec": spec})
        yield {"type": "ADDED", "object": live[-1]}


def cpu_ms(folder: Path, arguments: list[str], runs: int) -> float:
    environment = {
        **os.environ,
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    times = []
    for _ in range(runs):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if result.returncode not in (0, 1) or result.stderr:
            sys.exit(result.stderr)
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return statistics.median(times) * 1000


def plan_ms(folder: Path, pods: str, runs: int) -> float:
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "pods").write_text(pods)
    options = ["--machine", MACHINE, "--config", str(folder / "config.yaml"), "-o", "json"]
    return cpu_ms(folder, ["-m", "cpuwarden", "plan", str(folder / "pods"), *options], runs)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plan_ms(folder, ONE_POD, runs=1)  # fills the bytecode cache
        libraries = cpu_ms(folder, ["-c", "import click, yaml"], runs=11)
        one_pod = plan_ms(folder, ONE_POD, runs=11)
        short, long = (
            plan_ms(folder, "\n".join(map(json.dumps, watch_events(count))), runs=3)
            for count in (1_000, 10_000)
        )
    print(f"Python with click and PyYAML  {libraries:6.0f} ms")
    print(f"plan of one pod               {one_pod:6.0f} ms  (target: at most {ONE_POD_TARGET_MS} ms)")
    print(f"plan of 1,000 events          {short:6.0f} ms")
    print(
        f"plan of 10,000 events         {long:6.0f} ms  {long / short:.1f}x (target: at most {RATIO_TARGET}x)"
    )


if __name__ == "__main__":
    main()
