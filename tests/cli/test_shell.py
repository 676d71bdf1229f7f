"""The commands among the pipes, locales and variables of a real shell."""

import errno
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from cpuwarden.cli.main import cpuwarden

TOPOLOGY = ("topology", "--machine", "cores=4")


def run(*arguments, stdout=subprocess.PIPE, **options):
    command = [sys.executable, "-m", "cpuwarden", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize("output", ["text", "json"])
def test_a_closed_pipe_does_not_read_as_a_refusal(output):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = run(*TOPOLOGY, "-o", output, stdout=pipe)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_full_disk_gets_a_message():
    with open("/dev/full", "wb") as full:
        done = run(*TOPOLOGY, stdout=full)
    assert done.returncode == 2
    assert done.stderr.startswith(b"error: standard output: cannot be written")


def test_a_log_line_outside_the_locale_is_escaped():
    line = '\u65e5 Failed to ensure state of "/system": failed to list PIDs for root'
    done = run("doctor", "--log", "-", input=line.encode(), env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert (rb"\u65e5" in done.stdout, done.stderr) == (True, b"")


def test_a_picture_is_valid_in_any_locale(tmp_path):
    table = tmp_path / "\xe9\u65e5"
    table.write_text("# CPU,Core,Socket,Node\n0,0,0,0\n")
    done = run("topology", "--machine", table, "-o", "svg", env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert ElementTree.fromstring(done.stdout)[0].text == str(table)


@pytest.mark.parametrize(
    "arguments", [("plan", "--config"), ("status", "--state-dir"), ("doctor", "--config"), ("plan",)]
)
def test_an_unset_variable_does_not_mean_the_current_folder(arguments):
    result = CliRunner().invoke(cpuwarden, [*arguments, ""])
    assert result.exit_code == 2
    assert "the path is empty" in result.stderr


def test_the_list_of_commands_cuts_no_summary_short():
    listed = CliRunner().invoke(cpuwarden, ["--help"]).stdout.partition("Commands:")[2]
    assert "scheduler" in listed
    assert "..." not in listed


def test_a_misspelt_command_gets_a_suggestion():
    assert "Did you mean 'plan'?" in CliRunner().invoke(cpuwarden, ["paln"]).stderr


def deny(path, *_):
    raise PermissionError(errno.EACCES, "Permission denied", str(path))


def test_forgetting_sudo_gets_a_message(monkeypatch, tmp_path):
    monkeypatch.setattr("cpuwarden.cli.release.start_logging", lambda: None)
    monkeypatch.setattr("cpuwarden.cli.release.release_node", deny)
    result = CliRunner().invoke(cpuwarden, ["release", "--state-dir", str(tmp_path)])
    assert result.exit_code == 2
    assert f"{tmp_path}: Permission denied; run this as its owner, or with sudo" in result.stderr
