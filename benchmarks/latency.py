"""What a pinned workload gains: the example probe's latency on real CPUs, under `cpuwarden run`.

Run it as root on a quiet machine with at least two CPUs: `python -m benchmarks.latency`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
PERCENTILES = ("p50", "p99", "p99.9")
TARGET_RATIO = 1.10
# The neighbours start with the probe, and must outlast it.
NEIGHBOURS_EXTRA_S = 2


@dataclass(frozen=True)
class Case:
    label: str
    policy: str
    noisy: bool


IDLE = Case("idle machine", "static", noisy=False)
PINNED = Case("pinned, beside neighbours", "static", noisy=True)
UNPINNED = Case("quota and weight alone, beside neighbours", "none", noisy=True)


def pods_for(case: Case, seconds: int) -> list[dict]:
    probe = yaml.safe_load((EXAMPLES / "probe.yaml").read_text())
    # It must be pinned or not run at all.
    del probe["metadata"]["annotations"]
    probe["spec"]["containers"][0]["env"][0]["value"] = str(seconds)
    neighbours = list(yaml.safe_load_all((EXAMPLES / "neighbours.yaml").read_text())) if case.noisy else []
    for pod in neighbours:
        container = pod["spec"]["containers"][0]
        container["env"][0]["value"] = str(seconds + NEIGHBOURS_EXTRA_S)
        # As on a full node, the neighbours have asked for the CPU time that the probe has not.
        millicpu = (len(os.sched_getaffinity(0)) - 1) * 1000 // len(neighbours)
        container.setdefault("resources", {})["requests"] = {"cpu": f"{millicpu}m"}
    return [probe, *neighbours]


def measure(case: Case, seconds: int) -> dict[str, float]:
    """Microseconds by percentile."""
    with tempfile.TemporaryDirectory(prefix="cpuwarden-latency-") as scratch:
        pods, config, state_dir = (Path(scratch, name) for name in ("pods.yaml", "config.yaml", "state"))
        pods.write_text(yaml.safe_dump_all(pods_for(case, seconds)))
        pods.chmod(0o600)
        settings = {
            "apiVersion": "cpuwarden/v1",
            "kind": "WardenConfiguration",
            "cpuManagerPolicy": case.policy,
        }
        config.write_text(json.dumps(settings))
        command = [
            "run",
            str(pods),
            "--config",
            str(config),
            "--state-dir",
            str(state_dir),
            "--exit-when-done",
        ]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        done = subprocess.run(
            [sys.executable, "-m", "cpuwarden", *command],
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        if done.returncode != 0 or "Refused" in done.stderr or "\nwarning:" in done.stderr:
            raise SystemExit(f"{case.label}: the pods did not all run together\n{done.stderr}")
        if "enforcement=affinity" in done.stderr:
            raise SystemExit(
                "without writable cgroups there is no quota or weight to compare with; run as root"
            )
        lines = (state_dir / "logs/default_probe/probe.log").read_text().splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    # The cases take turns, so that a slow spell of the machine falls on them all.
    results: dict[Case, list[dict[str, float]]] = {IDLE: [], PINNED: [], UNPINNED: []}
    for _ in range(options.rounds):
        for case, rounds in results.items():
            rounds.append(measure(case, options.seconds))

    print(f"Microseconds: the median (and range) of {options.rounds} rounds of {options.seconds} s")
    print(f"{'':<44}" + "".join(f"{name:>24}" for name in PERCENTILES))
    for case, rounds in results.items():
        columns = ([figures[name] for figures in rounds] for name in PERCENTILES)
        cells = (f"{statistics.median(each):.0f} ({min(each):.0f}-{max(each):.0f})" for each in columns)
        print(f"{case.label:<44}" + "".join(f"{cell:>24}" for cell in cells))
    p99 = {case: statistics.median(figures["p99"] for figures in rounds) for case, rounds in results.items()}
    ratio = p99[PINNED] / p99[IDLE]
    verdict = "met" if ratio <= TARGET_RATIO else "missed"
    print(f"\np99 against idle: pinned {ratio:.2f} (target at most {TARGET_RATIO:.2f}: {verdict}), ", end="")
    print(f"unpinned {p99[UNPINNED] / p99[IDLE]:.2f}")


if __name__ == "__main__":
    main()
