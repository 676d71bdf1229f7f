"""The guest that the test runs in."""

import json
import subprocess
from functools import cache

from lab import layout
from lab.guests import Guest


@cache
def this_guest():
    return Guest.from_json((layout.OUT / "guest.json").read_text())


def native_driver():
    return "systemd" if this_guest().systemd else "cgroupfs"


def sh(*command, check=True, timeout=120, **options):
    """Runs a program, not a shell, and returns its standard output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    if check and done.returncode != 0:
        raise AssertionError(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def reload_systemd():
    sh("systemctl", "daemon-reload")
    # A reload applies cgroup properties after it has answered. The next job waits for that.
    sh("systemd-run", "--quiet", "--wait", "true")


def replace_file(path, document):
    """As JSON, and in one step, since a daemon may read it at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_text(json.dumps(document))
    draft.rename(path)


def new_log(name):
    """A path for a log that the host keeps, numbered so that it replaces no earlier one."""
    earlier = len(list(layout.OUT.glob(f"{name}-[0-9]*.log")))
    return layout.OUT / f"{name}-{earlier + 1}.log"
