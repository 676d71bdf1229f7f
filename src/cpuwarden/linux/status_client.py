"""Asks a running `run` or `agent` for its status. It imports none of the loop."""

import socket
from pathlib import Path

import msgspec

from cpuwarden.core.errors import WardenError
from cpuwarden.formats.status import SOCKET_FILE, Report, decode_report
from cpuwarden.linux.files import short_address


def ask_for_report(state_dir: Path, timeout_s: float = 30) -> Report:
    try:
        with socket.socket(socket.AF_UNIX) as connection, short_address(state_dir / SOCKET_FILE) as address:
            connection.settimeout(timeout_s)
            connection.connect(address)
            with connection.makefile("rb") as answer:
                return decode_report(answer.read())
    except PermissionError as error:
        problem = f"only its owner may ask the cpuwarden on {state_dir}"
        raise WardenError(problem, remedy="run this as that user, or with sudo") from error
    except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError) as error:
        problem = f"no cpuwarden is running on the state directory {state_dir}"
        raise WardenError(problem, remedy="start `run` or `agent`, or name its --state-dir") from error
    except (OSError, msgspec.DecodeError) as error:
        problem = f"the cpuwarden on {state_dir} gave no answer ({error})"
        raise WardenError(problem, remedy="look at its log") from error
