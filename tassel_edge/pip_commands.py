"""The pip commands that error messages suggest, valid for checkout, wheel and git installs."""

import os
import shlex
import subprocess
import sys


def format_pip_command(*arguments: str) -> str:
    """Return a command line that runs this interpreter's pip, which can differ from PATH's."""
    command = [sys.executable, "-m", "pip", *arguments]
    if os.name == "nt":
        return subprocess.list2cmdline(command)
    return shlex.join(command)


def format_install_extra_command(extra: str) -> str:
    """Return the command that installs the optional dependency group `extra`.

    tassel-edge is already installed, so pip downloads only the dependencies of `extra`.
    """
    return format_pip_command("install", f"tassel-edge[{extra}]")
