"""Options and path types that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from cpuwarden.formats.address import Address, parse_address

PLUGIN = "kubectl cpuwarden"

_Command = TypeVar("_Command", bound=Callable[..., object])


class GivenPath(click.Path):
    """Refuses the empty text of an unset variable, which would otherwise mean the current directory."""

    def convert(
        self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None
    ) -> Any:
        if value == "":
            self.fail("the path is empty; if it comes from a variable, set that", param, ctx)
        return super().convert(value, param, ctx)


def default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/cpuwarden")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "cpuwarden"


def _address(context: click.Context, parameter: click.Parameter, text: str | None) -> Address | None:
    return None if text is None else parse_address(text, parameter.opts[0])


def _not_empty(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """An unset variable must not come to mean this host, or the current context."""
    if text == "":
        raise click.BadParameter("the name is empty; if it comes from a variable, set that")
    return text


def called_as() -> str:
    return click.get_current_context().find_root().info_name or "cpuwarden"


def refuse_flags(reason: str, **given: object) -> None:
    """For flags that would otherwise be passed over in silence."""
    if flags := [f"--{name.replace('_', '-')}" for name, value in given.items() if value]:
        raise click.UsageError(f"leave out {' and '.join(flags)}: {reason}")


def require_local(*, named: bool, context: str | None, kubeconfig: Path | None) -> None:
    """For a command without --node. Whoever goes through kubectl seldom means the host that they sit at."""
    refuse_flags("only --node asks the API server", context=context, kubeconfig=kubeconfig)
    if called_as() == PLUGIN and not named:
        raise click.UsageError("name a node with --node, or a machine with --machine; / is this host")


def has_credentials(kubeconfig: Path | None) -> bool:
    """Whether a command that runs on a node is meant to reach the API server."""
    return kubeconfig is not None or "KUBERNETES_SERVICE_HOST" in os.environ


def output_option(*formats: str, help: str | None = None) -> Callable[[_Command], _Command]:
    choices = click.Choice(["text", *formats])
    return click.option("-o", "--output", type=choices, default="text", show_default=True, help=help)


def config_option(
    kinds: str = "KubeletConfiguration, a WardenConfiguration",
) -> Callable[[_Command], _Command]:
    text = f"A {kinds} or a directory of drop-ins. May repeat; later ones win."
    return click.option("--config", metavar="PATH", type=PATH, multiple=True, help=text)


PATH = GivenPath(path_type=Path, readable=False)

state_dir_option = click.option(
    "--state-dir",
    metavar="D",
    type=GivenPath(path_type=Path, file_okay=False, readable=False, resolve_path=True),
    default=default_state_dir,
    help="The directory with the state, lock, logs and socket.  "
    "[default: /var/lib/cpuwarden for root, else ~/.local/state/cpuwarden]",
)
listen_option = click.option(
    "--listen",
    metavar="ADDR",
    callback=_address,
    help="Serve /healthz, /readyz, /metrics, /status and /api/v2.0/machine on HOST:PORT.",
)
metrics_listen_option = click.option(
    "--metrics-listen",
    metavar="ADDR",
    multiple=True,
    callback=lambda context, option, texts: [it for text in texts if (it := _address(context, option, text))],
    help="Serve only /healthz, /readyz and /metrics, which name no pod, on HOST:PORT. May repeat.",
)
host_root_option = click.option(
    "--host-root",
    metavar="PATH",
    type=GivenPath(path_type=Path, exists=True, file_okay=False),
    default="/",
    help="In a container: where the host's files are mounted, for finding the kubelet.",
)
kubeconfig_option = click.option(
    "--kubeconfig",
    metavar="PATH",
    type=PATH,
    help="Credentials for the API server.  [default: the pod's own]",
)
users_kubeconfig_option = click.option(
    "--kubeconfig",
    metavar="PATH",
    type=PATH,
    help="Credentials for the API server.  [default: $KUBECONFIG, ~/.kube/config, or the pod's own]",
)
context_option = click.option(
    "--context",
    metavar="NAME",
    callback=_not_empty,
    help="The kubeconfig's context to use.  [default: the current one]",
)
node_name_option = click.option(
    "--node-name", envvar="NODE_NAME", show_envvar=True, help="This node's name in the cluster."
)
node_option = click.option(
    "--node", metavar="NAME", callback=_not_empty, help="Read this node through the API server."
)
