"""The examples run: through the demo, and from a copy installed from a wheel or a git URL."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from cpuwarden.core.cpuset import CpuSet
from tests.support.warden import cgroups_of_its_own, entering

CHECKOUT = Path(__file__).resolve().parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    return source


@pytest.fixture
def prefix():
    """What keeps a command's cgroups beneath the test's own."""
    with cgroups_of_its_own() if os.geteuid() == 0 else nullcontext({}) as cgroups:
        yield entering(cgroups.values())


def examples_lasting(seconds, folder):
    examples = shutil.copytree(CHECKOUT / "examples", folder / "examples")
    examples.chmod(0o755)
    for manifest in examples.glob("*.yaml"):
        manifest.write_text(manifest.read_text().replace('value: "7"', f'value: "{seconds}"'))
        manifest.chmod(0o644)
    return examples


def wheel_of(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def git_url_of(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "--message", "All")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package_of", [wheel_of, git_url_of])
def test_an_installed_copy_runs_the_example(package_of, source, prefix, tmp_path):
    environment = tmp_path / "environment"
    python = environment / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # It borrows the dependencies, but not the checkout: a folder's own .pth files are not read this way.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = (
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-compile",
    )
    run(python, "-m", "pip", *install, package_of(source))
    assert run(python, "-c", "import cpuwarden; print(cpuwarden.__file__)").startswith(str(environment))

    examples, state_dir = examples_lasting("0.2", tmp_path), tmp_path / "state"
    command = (environment / "bin/cpuwarden", "run", examples, "--state-dir", state_dir, "--exit-when-done")
    run(*prefix, *command, cwd="/", env={"PATH": f"{environment}/bin:{os.defpath}"})
    figures = (state_dir / "logs/default_probe/probe.log").read_text().split()
    assert figures[::3] == ["p50", "p99", "p99.9"]


def test_a_source_archive_leaves_out_the_users_own_files(source):
    (source / "values.yaml").touch()
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", source)
    with tarfile.open(next(source.glob("dist/*.tar.gz"))) as archive:
        held = {Path(name).parts[1] for name in archive.getnames()}
    assert held == {"src", "README.md", "pyproject.toml", "PKG-INFO", ".gitignore"}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU cannot be exclusive")
def test_the_demo_shows_that_nothing_else_ran_on_the_probes_cpu_and_both_latencies(prefix, tmp_path):
    shown = run(*prefix, sys.executable, examples_lasting("5", tmp_path) / "demo.py")
    ran_on = {"probe": set(), "spinner": set(), "copier": set()}
    for pod, cpus in re.findall(r"^  default/(\w+) .* CPUs (\S+)$", shown, re.MULTILINE):
        ran_on[pod].update(CpuSet.parse(cpus))
    assert all(ran_on.values())
    assert len(ran_on["probe"]) == 1
    assert ran_on["probe"].isdisjoint(ran_on["spinner"] | ran_on["copier"])
    if Path("/proc/self/schedstat").exists():
        assert int(re.search(r"still waited (\d+) ms", shown)[1]) < 60_000
    for case in ("pinned", "unpinned"):
        p50, p99, p999 = map(int, re.search(rf"^  {case} +(.*)", shown, re.MULTILINE)[1].split())
        assert 0 < p50 <= p99 <= p999
