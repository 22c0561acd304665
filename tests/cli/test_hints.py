"""The commands and options that error messages recommend exist."""

import ast
import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import typer.main

ROOT = Path(__file__).parents[2]
PACKAGES = "tassel_edge", "export", "engines", "benchmarks/tassel_bench"
EXTERNAL_OPTIONS = {"--nproc-per-node", "--help"}


@pytest.fixture(scope="module")
def options_by_command():
    options_by_command = {}
    for entry_point in distribution("tassel-edge").entry_points:
        command = typer.main.get_command(entry_point.load())
        subcommands = getattr(command, "commands", {"": command}).values()
        options_by_command[entry_point.name] = {
            option
            for subcommand in subcommands
            for parameter in subcommand.params
            for option in parameter.opts
        }
    return options_by_command


@pytest.fixture(scope="module")
def syntax_nodes():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_messages_name_only_existing_options(options_by_command, syntax_nodes):
    all_options = EXTERNAL_OPTIONS.union(*options_by_command.values())
    texts = [
        ast.unparse(node)
        for node in syntax_nodes
        if isinstance(node, ast.JoinedStr)
        or (isinstance(node, ast.Constant) and isinstance(node.value, str))
    ]
    assert texts

    for text in texts:
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]+", text)) <= all_options, text
        for command_name, arguments in re.findall(r"`(tassel-[a-z]+) ([^`]*)`", text):
            options = set(re.findall(r"--[a-z\d-]+", arguments))
            assert options <= options_by_command[command_name], text


def test_setting_error_parameters_occur_in_message(syntax_nodes):
    """A parameter that the message lacks would be shown under its Python name, or not at all."""
    calls = [
        node
        for node in syntax_nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "SettingError"
    ]
    assert calls

    for call in calls:
        for keyword in call.keywords:
            if keyword.arg == "parameters" and isinstance(keyword.value, ast.List):
                names = [
                    item.value for item in keyword.value.elts if isinstance(item, ast.Constant)
                ]
                message = ast.unparse(call.args[0])
                assert all(name in message for name in names), message
