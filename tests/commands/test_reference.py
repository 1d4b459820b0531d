"""The docs against --help."""

import re

import pytest
import typer
from typer.testing import CliRunner

from qwen3cli import __version__
from qwen3cli.cli.chat.slash_commands import COMMANDS
from qwen3cli.cli.main import app
from tests.commands.conftest import ROOT

FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
SECTIONS = dict(
    re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/commands.md").read_text("utf-8"), re.MULTILINE)
)


def documented(title):
    """The flags in the first column of a section's tables, and of the groups of options that it links to."""
    section = SECTIONS[title]
    flags = set(FLAG.findall(" ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))))
    groups = re.findall(r"\[(\w+ options)\]", section)
    return flags.union(*(documented(group.capitalize()) for group in groups))


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_command_has_the_flags_that_the_reference_gives(name):
    parameters = typer.main.get_command(app).commands[name].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")}
    assert documented(f"qwen3 {name}") | {"--debug"} == flags
    shown = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80", "NO_COLOR": "1"}).stdout
    assert flags <= set(FLAG.findall(shown))


def test_the_chat_page_lists_the_commands_that_help_does():
    rows = re.findall(r"^\| `(/\w+)", (ROOT / "docs/chat.md").read_text("utf-8"), re.MULTILINE)
    assert rows == list(COMMANDS)


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"qwen3 {__version__}\n"
