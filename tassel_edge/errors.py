"""The errors and warnings that a user can act on. Bugs keep their own exception types."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path


class TasselError(Exception):
    """Base class of every error that is not a bug. `str(error)` is one line.

    Attributes:
        reason: The cause and the fix, without the location.
        path: The file or directory that caused the error, if any.
        line: The 1-based line number in `path`, if known.
    """

    def __init__(
        self, reason: str, *, path: str | os.PathLike[str] | None = None, line: int | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = None if path is None else Path(path)
        self.line = line

    def __str__(self) -> str:
        return self._format_location() + self.reason

    def _format_location(self) -> str:
        if self.path is None:
            return ""
        if self.line is None:
            return f"{self.path}: "
        return f"{self.path}, line {self.line}: "


class MediaError(TasselError):
    """An image, array or video cannot be read."""


class TooCoarseError(TasselError):
    """The ground sample distance (GSD) is too large to resolve tassels."""


class ModelError(TasselError):
    """A model or checkpoint is missing, corrupt or in an unsupported format."""


class BackendUnavailableError(TasselError):
    """A backend cannot run this model correctly on this machine."""


class DatasetError(TasselError):
    """A dataset, plot file or CSV file is missing or malformed."""


class SettingError(TasselError, ValueError):
    """An argument is out of range, or conflicts with another argument.

    Attributes:
        parameters: The Python names of the parameters that `reason` mentions.
    """

    def __init__(
        self,
        reason: str,
        *,
        parameters: Sequence[str] = (),
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(reason, path=path)
        self.parameters = tuple(parameters)

    def format_message(self, format_parameter: Callable[[str], str]) -> str:
        """Return the message with the first mention of each of `parameters` reformatted.

        The commands use this to show `tassel_px` as `--tassel-px`.
        """
        reason = self.reason
        for parameter in self.parameters:
            pattern = rf"(?<![\w-]){parameter}(?![\w-])"
            reason = re.sub(pattern, lambda match: format_parameter(match[0]), reason, count=1)
        return self._format_location() + reason


class WarningMessage(str):
    """The text of a warning about a field count or a dataset.

    Attributes:
        kind: A stable identifier to branch on. The text can change between releases.
    """

    kind: str

    def __new__(cls, kind: str, message: str) -> "WarningMessage":
        warning = super().__new__(cls, message)
        warning.kind = kind
        return warning

    def __reduce__(self) -> tuple[type["WarningMessage"], tuple[str, str]]:
        return WarningMessage, (self.kind, str(self))
