"""`cpuwarden doctor`: names the cause of a node's CPU trouble, and changes nothing."""

import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click

from cpuwarden.cli.options import (
    GivenPath,
    config_option,
    context_option,
    default_state_dir,
    node_option,
    output_option,
    refuse_flags,
    require_local,
    users_kubeconfig_option,
)
from cpuwarden.cli.output import print_json, print_warnings, printable
from cpuwarden.cli.topology import machine_option
from cpuwarden.core.errors import InputError
from cpuwarden.doctor.checks import examine
from cpuwarden.doctor.findings import Finding, Report
from cpuwarden.doctor.gather import gather
from cpuwarden.doctor.logs import explain_log, with_log_findings
from cpuwarden.doctor.measure.report import with_measurement
from cpuwarden.doctor.measure.results import Measurement
from cpuwarden.doctor.snapshot import Snapshot
from cpuwarden.doctor.warden import StateDirs, agents_host_root
from cpuwarden.linux.filetree import FolderTree
from cpuwarden.machine.load import load_machine

EXIT_ERROR_FOUND = 1
_MEASURABLE_S = (1, 600)

found_state_dir_option = click.option(
    "--state-dir",
    metavar="D",
    type=GivenPath(readable=False, file_okay=False, resolve_path=True),
    help="cpuwarden's state directory.  "
    "[default: that of the running cpuwarden, else this user's, else root's]",
)


def state_dirs(given: str | None, machine_spec: str | None) -> StateDirs:
    """This user's own directory says nothing about another machine."""
    return StateDirs(given, str(default_state_dir())) if machine_spec in (None, "/") else StateDirs(given)


def _seconds(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    least, most = _MEASURABLE_S
    with suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise click.BadParameter(f"{text!r} is not a number of seconds from {least} to {most}")


@click.command()
@machine_option
@config_option()
@found_state_dir_option
@click.option(
    "--log",
    metavar="FILE",
    type=GivenPath(readable=False, allow_dash=True),
    help="Explain a kubelet or runtime log; - is standard input. Given alone, only the log is read.",
)
@click.option(
    "--measure",
    metavar="SECONDS",
    callback=_seconds,
    help="Also watch the exclusive CPUs for so long, and say who else had them.",
)
@node_option
@context_option
@users_kubeconfig_option
@output_option("json")
def doctor(
    machine_spec: str | None,
    config: tuple[Path, ...],
    state_dir: str | None,
    log: str | None,
    measure: float | None,
    node: str | None,
    context: str | None,
    kubeconfig: Path | None,
    output: str,
) -> None:
    """Find CPU and cgroup faults on any node, with or without cpuwarden.

    Exits with 1 if a finding is an error.
    """
    examined_at = measurement = None
    if measure and node:
        raise click.UsageError(
            "--measure watches the machine that it runs on; run `cpuwarden doctor --measure SECONDS` "
            "without --node on that node, or in its agent's pod with `kubectl exec`"
        )
    if measure:
        refuse_flags("--measure watches the machine that it runs on", log=log)
    if node:
        from cpuwarden.cli.cluster_status import published_findings

        refuse_flags(
            "the node's agent has examined it", machine=machine_spec, config=config, state_dir=state_dir
        )
        report, examined_at = published_findings(kubeconfig, context, node)
    else:
        require_local(named=bool(machine_spec or log), context=context, kubeconfig=kubeconfig)
        only_log = log is not None and machine_spec is None and not config and state_dir is None
        report = Report([])
        if not only_log:
            report, measurement = _examine_node(machine_spec, config, state_dir, measure)
    if log is not None:
        from_log = _explain_with_progress(log)
        if from_log is None:
            print_warnings(["the log is empty; check the unit's name, and run journalctl as root"])
        elif not from_log:
            click.echo("The log shows no known CPU fault of a kubelet or a runtime.", err=True)
        report = with_log_findings(report, from_log or [])
    if output == "json":
        measured = {"measurement": measurement and asdict(measurement)} if measure else {}
        print_json(asdict(report) | measured | ({"examined_at": examined_at} if examined_at else {}))
    else:
        from cpuwarden.cli.views.doctor_text import print_report
        from cpuwarden.cli.views.measurement import print_measurement

        if measurement:
            print_measurement(measurement)
        print_report(report)
        if examined_at:
            click.echo(f"The node's agent examined it at {printable(examined_at)}.")
    if report.has_error:
        sys.exit(EXIT_ERROR_FOUND)


def _explain_with_progress(log: str) -> list[Finding] | None:
    if not sys.stderr.isatty():
        return explain_log(log)
    from rich import progress
    from rich.console import Console

    columns = (
        "reading the log",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=os.path.getsize(log) if os.path.isfile(log) else None)
        return explain_log(log, lambda size: bar.advance(task, size))


def _examine_node(
    machine_spec: str | None, config: tuple[Path, ...], state_dir: str | None, seconds: float | None
) -> tuple[Report, Measurement | None]:
    machine_spec = machine_spec or agents_host_root(FolderTree())
    machine = load_machine(machine_spec)
    print_warnings(machine.warnings)
    try:
        facts = gather(machine, config, state_dirs(state_dir, machine_spec))
        for manager in (facts.kubelet, facts.warden):
            print_warnings(manager.config.warnings if manager and manager.config else ())
        node = Snapshot(machine, facts)
        return with_measurement(examine(node), node, seconds) if seconds else (examine(node), None)
    except InputError as error:
        raise error.located(machine_spec or "this host") from error
