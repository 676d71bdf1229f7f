"""One boot of one guest, from power-on to its results."""

import subprocess
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path

from lab import cores
from lab.results import Result, ResultReader
from lab.schedule import PYTEST_OPTIONS, Boot

BOOT_ATTEMPTS = 3
BOOT_LIMIT_S = 90
# Tests have a limit of their own. This one is for a guest whose kernel has hung.
SILENCE_LIMIT_S = 1800


class Session:
    def __init__(self, boot: Boot, command: Sequence[str], out: Path, *, stop_early: bool) -> None:
        self._boot = boot
        self._command = command
        self._out = out
        self._stop_early = stop_early
        self._reader = ResultReader(out / "results.jsonl")
        self._results: list[Result] = []

    def run(self, core: int) -> list[Result]:
        """A boot that hangs is tried again. Tests that have started never are."""
        self._write_orders()
        started = time.monotonic()
        for _attempt in range(BOOT_ATTEMPTS):
            self._say(f"booting on core {core} for {len(self._boot.tests)} tests")
            self._power_on(core)
            if self._tests_started():
                break
        self._account_for_the_rest()
        self._say(f"done in {time.monotonic() - started:.0f} s")
        return self._results

    def _write_orders(self) -> None:
        self._out.mkdir(parents=True)
        (self._out / "guest.json").write_text(self._boot.guest.to_json())
        options = [*PYTEST_OPTIONS, "-p", "lab.reporting", "--verbose", "--tb=short", "-rN"]
        if self._stop_early:
            options.append("--exitfirst")
        tests, reboot_at = self._boot.tests, self._boot.reboot_at
        (self._out / "arguments").write_text("\0".join([*options, *tests[:reboot_at]]))
        if reboot_at:
            (self._out / "arguments-after-reboot").write_text("\0".join([*options, *tests[reboot_at:]]))

    def _power_on(self, core: int) -> None:
        with (self._out / "qemu.log").open("a") as log:
            qemu = subprocess.Popen(
                [*cores.confined_to(core), *self._command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            cores.favour_session(qemu.pid)
            self._follow(qemu)
        finally:
            qemu.kill()
            qemu.wait()
        self._take_results()

    def _follow(self, qemu: subprocess.Popen[bytes]) -> None:
        last_news = time.monotonic()
        while qemu.poll() is None:
            time.sleep(0.25)
            if self._take_results():
                last_news = time.monotonic()
            limit_s = SILENCE_LIMIT_S if self._tests_started() else BOOT_LIMIT_S
            if time.monotonic() - last_news > limit_s:
                self._say(f"no sign of life for {limit_s} s")
                return

    def _tests_started(self) -> bool:
        return (self._out / "pytest.log").exists()

    def _take_results(self) -> bool:
        results = list(self._reader.newly_finished())
        for result in results:
            self._record(result)
        return bool(results)

    def _account_for_the_rest(self) -> None:
        """A guest that stopped early, or proved nothing, must not look like a success."""
        if self._stop_early and any(result.outcome == "failed" for result in self._results):
            return
        finished = {result.test for result in self._results}
        missing = [test for test in self._boot.tests if test not in finished]
        if missing:
            self._say(f"FAILED: {len(missing)} tests did not finish\n{self._last_words()}")
            self._results += [Result(test, "failed") for test in missing]
        elif all(result.outcome == "skipped" for result in self._results):
            self._record(Result("(every test was skipped)", "failed"))

    def _last_words(self) -> str:
        logs = [self._out / name for name in ("qemu.log", "console.log", "pytest.log")]
        tails = [log.read_text(errors="replace")[-2000:] for log in logs if log.exists()]
        return textwrap.indent("\n".join(tails), "    ")

    def _record(self, result: Result) -> None:
        self._results.append(result)
        outcome = "FAILED" if result.outcome == "failed" else result.outcome
        line = f"{outcome} {result.test} ({result.seconds:.1f} s)"
        self._say(f"{line}\n{textwrap.indent(result.detail, '    ')}".rstrip())

    def _say(self, text: str) -> None:
        print(f"[{self._boot.name}] {text}\n", end="", flush=True)
