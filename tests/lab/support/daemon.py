"""The long-running programs of a node."""

import errno
import os
import signal
import subprocess
from functools import cache

from tests.lab.support.guest import new_log, sh
from tests.lab.support.kernel import cgroup_folder, make_cpuset
from tests.lab.support.waiting import wait_for

NODE_ADDRESS = "10.0.0.1"
DAEMONS_CGROUP = "/daemons"

# Each switch between processes empties the emulator's TLB, and Go's runtime wakes up very often. With
# lazier timers, no preemption on wake-up and less garbage collection, containers start twice as fast.
TIMER_SLACK_NS = 5_000_000
GO_SETTINGS = {"GOGC": "400", "GODEBUG": "asyncpreemptoff=1"}


@cache
def _prepare_machine():
    # The kubelet refuses an address in 127.0.0.0/8 as the node's.
    sh("ip", "address", "add", f"{NODE_ADDRESS}/32", "dev", "lo")
    # Wake-ups across CPUs are very slow under emulation. Unlike an affinity, a cpuset is not
    # inherited by containers.
    make_cpuset(DAEMONS_CGROUP, "0")


class Daemon:
    """Each start has a log of its own, which the host keeps. Leaving a `with` block stops it."""

    def __init__(self, name, *command):
        self.name = name
        self.command = list(command)
        self.process = None
        self.log_path = None

    def launch(self):
        """Starts it without waiting, so that several can get ready at once."""
        _prepare_machine()
        self.log_path = new_log(self.name)
        steps = [
            f"echo $$ >{cgroup_folder(DAEMONS_CGROUP)}/cgroup.procs",
            f"echo {TIMER_SLACK_NS} >/proc/self/timerslack_ns",
            'exec chrt --batch 0 "$@"',
        ]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                ["sh", "-c", " && ".join(steps), "sh", *map(str, self.command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **GO_SETTINGS},
                start_new_session=True,
            )
        return self

    def is_ready(self):
        return True

    def wait_until_ready(self, timeout=180):
        wait_for(lambda: not self.is_alive() or self.is_ready(), self.name, timeout, interval=0.5)
        assert self.is_alive(), f"{self.name} exited with {self.process.returncode}:\n{self.log()[-2000:]}"
        return self

    def start(self):
        return self.launch().wait_until_ready()

    def is_alive(self):
        return self.process is not None and self.process.poll() is None

    def log(self):
        for _ in range(10):
            try:
                return self.log_path.read_text(errors="replace")
            except OSError as error:
                # On Linux 7.2, a read over 9p can fail so while the file grows.
                if error.errno != errno.ENODATA:
                    raise
        raise AssertionError(f"{self.log_path} stays unreadable")

    def stop(self, signal_number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
