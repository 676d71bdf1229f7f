"""Manifests for the built-in runtime, whose containers leave evidence in a folder."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from cpuwarden.runtimes.process import supervisor
from cpuwarden.runtimes.process.supervision import find_supervisors

IDLE = "exec sleep 600"
# Shell builtins only, so that this is what the container's very first instructions saw.
_REPORT = (
    'while read -r key value; do [ "$key" = Cpus_allowed_list: ] && cpus=$value; done < /proc/self/status; '
    'echo "$$$$ $cpus" >> "$EVIDENCE"; '
)


def is_alive(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


class StaticPods:
    """A manifest folder and a state folder. A container is known by a name that is unique in the test."""

    def __init__(self, top):
        self.top = top
        self.folder, self.state_dir, self.evidence = top / "manifests", top / "state", top / "evidence"
        for folder in (self.folder, self.state_dir, self.evidence):
            folder.mkdir(mode=0o755)
        self.evidence.chmod(0o777)

    def container(self, name, script=IDLE, *, cpu=None, request=None, memory="64Mi", **fields):
        """`cpu` makes it Guaranteed, and `request` Burstable."""
        resources = {"limits": {"cpu": cpu, "memory": memory}} if cpu else {}
        resources |= {"requests": {"cpu": request}} if request else {}
        env = [{"name": "EVIDENCE", "value": str(self.evidence / f"{name}.starts")}, *fields.pop("env", [])]
        return {
            "name": name,
            "image": "host",
            "command": ["/bin/sh", "-c", _REPORT + script],
            "workingDir": str(self.evidence),
            "env": env,
            "resources": resources,
        } | fields

    def write(self, name, *containers, annotations=None, **spec):
        metadata = {"name": name, "annotations": annotations or {}}
        spec = {"containers": containers, "terminationGracePeriodSeconds": 20} | spec
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        draft = self.top / "draft"
        draft.write_text(json.dumps(document))
        draft.chmod(0o644)
        draft.replace(self.file(name))

    def add(self, name, script=IDLE, *, spec=None, annotations=None, **fields):
        """A pod whose one container has its name."""
        self.write(name, self.container(name, script, **fields), annotations=annotations, **spec or {})

    def file(self, name):
        return self.folder / f"{name}.yaml"

    def remove(self, name):
        self.file(name).unlink()

    def starts(self, name):
        """The pid and the CPUs that each run of a container began with."""
        return [(int(line.split()[0]), line.split()[1]) for line in self.read(f"{name}.starts").splitlines()]

    def pid(self, name):
        """Of its latest run; None before the first."""
        return next((pid for pid, _ in reversed(self.starts(name))), None)

    def read(self, name):
        try:
            return (self.evidence / name).read_text()
        except FileNotFoundError:
            return ""

    def log(self, pod, container=None):
        path = self.state_dir / "logs" / f"default_{pod}" / f"{container or pod}.log"
        return path.read_text() if path.exists() else ""

    def supervisors(self):
        """Their pids, by container name."""
        found = find_supervisors(self.state_dir.resolve() / "pods")
        return {attempt.status_file.stem: process.pid for attempt, process in found.items()}

    def kill_leftovers(self):
        for pid in self.supervisors().values():
            with suppress(ProcessLookupError):
                os.kill(pid, supervisor.KILL)
                os.kill(pid, signal.SIGCONT)
