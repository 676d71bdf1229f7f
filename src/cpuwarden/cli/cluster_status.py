"""`status --cluster`, `status --node` and `doctor --node`: what the agents last reported."""

import json
import time
from pathlib import Path
from typing import cast

import click
import msgspec

from cpuwarden.cli.options import called_as
from cpuwarden.cli.output import print_json, print_warnings, printable
from cpuwarden.cli.views.cluster import print_cluster, print_node
from cpuwarden.cli.views.layout import Owners
from cpuwarden.cli.views.svg import render_svg
from cpuwarden.cluster.credentials import users_credentials
from cpuwarden.cluster.overview import NodeOverview, NodeState, summarize
from cpuwarden.cluster.queries import Queries, QueryError, node_name
from cpuwarden.cluster.report import read_examination, read_report
from cpuwarden.core.cpuset import CpuSet
from cpuwarden.core.errors import InputError, WardenError
from cpuwarden.core.notices import Mode
from cpuwarden.doctor.findings import Cause, Finding, Report, Severity, Skipped

_UNREPORTED = "there is no agent, or it cannot work; see its pod's state and log"


def show_cluster(kubeconfig: Path | None, context: str | None, as_json: bool) -> None:
    with Queries(users_credentials(kubeconfig, context)) as queries:
        nodes = [summarize(sent, time.time()) for sent in queries.reports()]
        try:
            unreported = queries.node_names() - {it.node for it in nodes}
        except WardenError as error:
            print_warnings([f"nodes that have no report are left out: {error}"])
        else:
            nodes += [
                NodeOverview(name, NodeState.UNREPORTED, "", message=_UNREPORTED) for name in unreported
            ]
    nodes.sort(key=lambda overview: overview.node)
    if as_json:
        # The standard library escapes all that is not ASCII, but indents slowly.
        click.echo(msgspec.json.format(json.dumps({"nodes": msgspec.to_builtins(nodes)})))
    else:
        print_cluster(nodes, called_as())


def show_node(kubeconfig: Path | None, context: str | None, node: str, output: str) -> None:
    name = node_name(node)
    with Queries(users_credentials(kubeconfig, context)) as queries:
        sent = queries.report(name)
        try:
            sent.sent_at()  # Refuses a heartbeat that cannot be read.
            reported = read_report(sent.report)
        except InputError as error:
            raise error.located(f"node {name}") from error
        try:
            names = {pod.uid: pod.full_name for pod in queries.pods(name)}
        except QueryError as error:
            print_warnings([f"pods are shown by UID: {error}"])
            names = {}
    overview, pools = summarize(sent, time.time()), reported.assignments.pools
    # An observer's corrections are only what it would do. Init containers come last, to lose on the map.
    grants = {
        names.get(uid, uid): dict(reversed(list(holder.grants.items())))
        for uid, holder in reported.holders(kubelets=reported.mode is Mode.OBSERVE).items()
        if holder.grants
    }
    held = CpuSet.union(cpus for own in grants.values() for cpus in own.values())
    shared = (pools.shareable & reported.usable) - held
    if output == "json":
        cpus = {"usable": reported.usable, "reserved": reported.reserved, "shared": shared}
        document = msgspec.structs.asdict(overview) | cpus | {"assignments": grants}
        print_json(msgspec.to_builtins(document, enc_hook=str))
        return
    exclusive = {f"{pod}/{container}": it for pod, own in grants.items() for container, it in own.items()}
    owners = Owners(reported.reserved, shared, dict(sorted(exclusive.items(), key=lambda it: it[1].lowest)))
    if output == "svg":
        print_warnings(filter(None, [overview.message]))
        click.echo(render_svg(pools.topology, owners, name))
    else:
        print_node(overview, pools.topology, owners)


def published_findings(kubeconfig: Path | None, context: str | None, node: str) -> tuple[Report, str]:
    """With the time at which the node was examined."""
    name = node_name(node)
    with Queries(users_credentials(kubeconfig, context)) as queries:
        sent = queries.report(name)
    afresh = "run `cpuwarden doctor` in the agent's pod"
    try:
        examination, stale = read_examination(sent.report), sent.is_stale(time.time())
    except InputError as error:
        raise WardenError(f"node {name}: {error.problem}", remedy=f"{error.remedy}, or {afresh}") from error
    overview = summarize(sent, time.time())
    silence = overview.message if stale else ""
    if examination is None:
        remedy = silence or "ask again in two minutes"
        raise WardenError(f"the agent has yet to examine node {name}", remedy=remedy)
    if examination.failure:
        raise WardenError(f"the agent could not examine node {name}: {examination.failure}", remedy=afresh)
    print_warnings([f"the findings may be out of date: {silence}"] if silence else [])
    if examination.omitted:
        print_warnings([f"{examination.omitted} more findings did not fit in the report; {afresh}"])
    # The conditions are seconds old, and the findings minutes.
    told = " ".join(f"{it.id} {it.message}" for it in examination.findings)
    news = (it for it in overview.conditions if it.id not in told)
    print_warnings(f"the agent now reports the condition {it.id}: {it.message}" for it in news)
    findings = [
        # A later release's agent may know more causes and grades.
        Finding(
            cast(Cause, printable(it.id)),
            Severity(it.severity) if it.severity in list(Severity) else Severity.WARNING,
            it.message,
            it.evidence,
            it.remedy,
        )
        for it in examination.findings
    ]
    skipped = [Skipped(cast(Cause, printable(it.id)), it.reason) for it in examination.skipped]
    return Report(findings, skipped), examination.at
