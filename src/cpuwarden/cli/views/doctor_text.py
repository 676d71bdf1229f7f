"""`doctor` for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from cpuwarden.cli.output import counted, printable
from cpuwarden.cli.views.console import make_console
from cpuwarden.doctor.findings import Finding, Report, Severity

_MOST_LISTED = 12
_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.INFO: "bold blue"}


def print_report(report: Report) -> None:
    console = make_console()
    for finding in report.findings:
        _print_finding(console, finding)
    by_reason = defaultdict(list)
    for skipped in report.skipped:
        by_reason[skipped.reason].append(skipped.id)
    for reason, causes in by_reason.items():
        console.print(Text.assemble(("skipped", "bold"), f": {printable(reason)}"))
        _print_indented(console, ", ".join(causes), 2, style="dim")
        console.print()
    console.print(_summary(report))


def _print_finding(console: Console, finding: Finding) -> None:
    console.print(Text.assemble((finding.severity, _STYLES[finding.severity]), ": ", (finding.id, "bold")))
    _print_indented(console, finding.message, 2)
    # Paths and commands are for pasting, so the terminal may fold them but no line break is put in.
    for line in _shortened(finding.evidence):
        console.print(f"    - {printable(line)}", style="dim", soft_wrap=True)
    advice, *literal = finding.remedy.split("\n")
    _print_indented(console, f"Remedy: {advice}", 2)
    for line in literal:
        console.print(f"    {printable(line)}", style="cyan", soft_wrap=True)
    console.print()


def _shortened(lines: Sequence[str]) -> Sequence[str]:
    if len(lines) <= _MOST_LISTED + 1:
        return lines
    return [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more, which -o json lists"]


def _print_indented(console: Console, text: str, indent: int, style: str = "") -> None:
    for line in Text(printable(text), style=style).wrap(console, console.width - indent):
        line.rstrip()
        console.print(Text(" " * indent) + line)


def _summary(report: Report) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    parts = [counted(counts[Severity.ERROR], "error"), counted(counts[Severity.WARNING], "warning")]
    if report.skipped:
        parts.append(f"{counted(len(report.skipped), 'check')} skipped")
    return ", ".join(parts)
