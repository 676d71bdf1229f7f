"""Run the example pods pinned and unpinned, and show where they really ran and the probe's latency."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cpuwarden.core.cpuset import CpuSet
from cpuwarden.linux.procfs import process_trees, read_stat

EXAMPLES = Path(__file__).resolve().parent
CPUWARDEN = [sys.executable, "-m", "cpuwarden"]
PROBE = "default/probe"
LATENCY_TITLE = "The probe's latency, in microseconds"
SAMPLE_PERIOD_S = 0.1
# In /proc/PID/stat, counted from the field after the command's name.
LAST_CPU_FIELD = 36


@contextmanager
def running(top: Path, policy: str) -> Iterator[subprocess.Popen[bytes]]:
    """`cpuwarden run` on the examples, with all its files in the new folder `top`."""
    # As root, `run` refuses manifests that the checkout's owner could change, so it gets copies.
    folder, settings = top / "pods", top / "settings.yaml"
    top.mkdir(mode=0o700)
    folder.mkdir(mode=0o700)
    for manifest in EXAMPLES.glob("*.yaml"):
        shutil.copyfile(manifest, folder / manifest.name)
        (folder / manifest.name).chmod(0o600)
    # A partition would take the probe's CPU from the whole machine, which is too much for a demonstration.
    fields = {"cpuManagerPolicy": policy, "kernelPartitions": False}
    settings.write_text(json.dumps({"apiVersion": "cpuwarden/v1", "kind": "WardenConfiguration"} | fields))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    command = [*CPUWARDEN, "run", str(folder), "--state-dir", str(top / "state"), "--exit-when-done"]
    command += ["--config", str(settings)]
    with (top / "run.log").open("wb") as output:
        # In a session of its own it gets one request to stop, from here, and not Ctrl-C as well.
        manager = subprocess.Popen(
            command, stderr=output, env=os.environ | {"PATH": path}, start_new_session=True
        )
    try:
        yield manager
    finally:
        manager.terminate()
        manager.wait()


def running_containers(manager: subprocess.Popen[bytes], state_dir: Path) -> dict[str, int]:
    """The top pid of each pod, once none is waiting; empty if the manager ends first."""
    while manager.poll() is None:
        answer = subprocess.run(
            [*CPUWARDEN, "status", "--state-dir", str(state_dir), "-o", "json"], capture_output=True
        )
        rows = json.loads(answer.stdout)["containers"] if answer.returncode == 0 else []
        if rows and all(row["state"] != "waiting" for row in rows):
            return {row["pod"]: row["pid"] for row in rows if row["pid"]}
        time.sleep(SAMPLE_PERIOD_S)
    return {}


def whereabouts(pods: dict[str, int]) -> Iterator[tuple[str, int, str, int]]:
    """The pod, the pid, the program and the CPU that it last ran on, for each process of a workload."""
    trees = process_trees(pods.values())
    for pod, top in pods.items():
        for pid in trees[top][1:]:
            try:
                program, _, fields = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
            except OSError:
                continue
            yield pod, pid, program, int(fields.split()[LAST_CPU_FIELD])


def waited_s(pid: int) -> float:
    """How long it has been ready to run while something else had the CPU; 0 if the kernel does not say."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0


def sample(pods: dict[str, int]) -> tuple[dict[tuple[str, str], set[int]], float]:
    """Each program's CPUs, and the probe's wait. Only while it runs: then its CPU goes back to the others."""
    seen, waited = defaultdict(set), 0.0
    while (found := list(whereabouts(pods))) and PROBE in pods and read_stat(pods[PROBE]):
        for pod, pid, program, cpu in found:
            seen[pod, program].add(cpu)
            if pod == PROBE:
                waited = max(waited, waited_s(pid))
        time.sleep(SAMPLE_PERIOD_S)
    return seen, waited


def show_placement(manager: subprocess.Popen[bytes], state_dir: Path) -> None:
    pods = running_containers(manager, state_dir)
    if not pods:
        return
    with subprocess.Popen([*CPUWARDEN, "status", "--state-dir", str(state_dir)]):
        seen, waited = sample(pods)
    print("\nWhere each process really ran, sampled from /proc:")
    for (pod, program), cpus in sorted(seen.items()):
        print(f"  {pod:<18}{program:<12}CPUs {CpuSet.of(cpus)}")
    if waited:
        print(
            f"\nThe probe still waited {waited * 1000:.0f} ms in all for its CPU. This demo moves only its "
            "own pods away,\nso on a busy machine pinned can lose. docs/isolation.md has the remedy."
        )


def latencies(manager: subprocess.Popen[bytes], top: Path) -> dict[str, str]:
    """Microseconds by percentile, once the pods have ended."""
    probe_log = top / "state/logs/default_probe/probe.log"
    figures = probe_log.read_text().split() if manager.wait() == 0 else []
    if "p99" not in figures:
        raise SystemExit((top / "run.log").read_text())
    return dict(zip(figures[::3], figures[1::3], strict=True))


def show(scratch: Path) -> None:
    print("Running a latency probe on a CPU of its own, beside two noisy neighbours.\n", flush=True)
    with running(scratch / "pinned", "static") as manager:
        show_placement(manager, scratch / "pinned/state")
        pinned = latencies(manager, scratch / "pinned")
    print("\nRunning the same pods again, all on the same CPUs.", flush=True)
    with running(scratch / "unpinned", "none") as manager:
        unpinned = latencies(manager, scratch / "unpinned")
    print(f"\n{LATENCY_TITLE}" + "".join(f"{name:>8}" for name in pinned))
    for label, figures in (("  pinned", pinned), ("  unpinned", unpinned)):
        print(label.ljust(len(LATENCY_TITLE)) + "".join(f"{figure:>8}" for figure in figures.values()))
    print("\nOne short run proves little. docs/benchmarks.md has Redis and PostgreSQL over many rounds.")


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="cpuwarden-demo-") as scratch:
        try:
            show(Path(scratch))
        except KeyboardInterrupt:
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
