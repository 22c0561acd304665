"""Writing output files into a directory that can also contain the user's files."""

from collections.abc import Iterable
from pathlib import Path

from tassel_edge.errors import SettingError
from tassel_edge.io.manifest import ManifestEntry, append_entries, read_entries


class OutputDirectory:
    """A directory in which only files that tassel-edge wrote are replaced or deleted.

    A manifest in the directory lists those files. Input discovery skips them.

    Args:
        path: The directory. It is created when the first output is written.
        inputs: The files that the current command reads. They are never replaced.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        self.path = path
        self._inputs = {input_path.resolve() for input_path in inputs}

    def read_manifest(self) -> set[Path]:
        """Return the paths of the registered outputs, including any that were deleted since."""
        try:
            return {self.path / entry.path for entry in read_entries(self.path)}
        except OSError:
            return set()

    def register_output(self, name: str) -> Path:
        """Add the relative path `name` to the manifest, and return the path to write to."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.path / name not in self.read_manifest():
            append_entries(self.path, [ManifestEntry(name)])
        return self.path / name

    def find_outputs(self, patterns: Iterable[str]) -> list[str]:
        """Return the relative POSIX paths of the registered outputs that match `patterns`."""
        names = {path.relative_to(self.path).as_posix() for path in self._find_files(patterns)}
        return sorted(names & {entry.path for entry in read_entries(self.path)})

    def require_not_inputs(self, names: Iterable[str]) -> None:
        """Raise `SettingError` if writing one of `names` would replace an input."""
        for name in names:
            if (self.path / name).resolve() in self._inputs:
                raise _create_replace_error(self.path / name, "it is an input")

    def require_replaceable(self, patterns: Iterable[str]) -> None:
        """Raise `SettingError` if a file that matches `patterns` is not a registered output."""
        outputs = self.read_manifest()
        for path in self._find_files(patterns):
            if path.resolve() in self._inputs:
                raise _create_replace_error(path, "it is an input")
            if path not in outputs:
                raise _create_replace_error(path, "tassel-edge did not write it")

    def require_header(self, name: str, header: str) -> None:
        """Raise `SettingError` if the file `name` exists and does not start with `header`.

        This protects the outputs that users edit in place. Line endings are compared as `\\n`.
        """
        path = self.path / name
        if not path.is_file():
            return
        with path.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(header)) != header:
                raise _create_replace_error(path, "it was edited or written by another program")

    def require_empty(self) -> None:
        """Raise `SettingError` if the directory contains anything except hidden files."""
        if not self.path.exists():
            return
        if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise SettingError(
                "the output directory is not empty. Choose a new directory.", path=self.path
            )

    def _find_files(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]


def _create_replace_error(path: Path, cause: str) -> SettingError:
    return SettingError(
        f"cannot replace this file, because {cause}. Choose another output path.", path=path
    )
