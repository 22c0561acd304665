"""Replacing all the outputs of a command together, without losing a file that the user changed."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tassel_edge.errors import WarningMessage
from tassel_edge.formatting import format_name_list
from tassel_edge.io.directory_lock import lock_work_directory
from tassel_edge.io.file_swap import FileSwap
from tassel_edge.io.files import compute_sha256, delete_tree, list_files, require_regular_file
from tassel_edge.io.manifest import (
    MANIFEST_NAME,
    ManifestEntry,
    append_entries,
    is_unchanged,
    read_entries,
)
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.io.unique_names import generate_numbered_stems

_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@dataclass(frozen=True, slots=True)
class OutputSet:
    """The outputs of one command. The sets of several commands can share a directory.

    Attributes:
        command: The command's name, from which the work directory is named.
        marker_name: The output that exists only beside a complete set.
        patterns: Glob patterns of the earlier outputs to remove if a new set does not have them.
    """

    command: str
    marker_name: str
    patterns: tuple[str, ...]


class OutputTransaction:
    """Staged outputs, which replace the earlier ones on `commit`. Use `open_transaction`.

    Attributes:
        staging_directory: The directory to write the outputs to.
        is_committed: Whether the staged outputs are now the result, even if `commit` raised.
        warnings: One warning for each backup directory that was created.
    """

    def __init__(self, directory: Path, output_set: OutputSet) -> None:
        self._directory = directory
        self._patterns = output_set.patterns
        self._work_directory = _get_work_directory(directory, output_set)
        self._swap = FileSwap(self._work_directory, output_set.marker_name)
        self.staging_directory = self._swap.new_directory
        self.is_committed = False
        self.warnings: list[WarningMessage] = []

    def commit(self) -> None:
        """Replace the earlier outputs with the staged ones, and back up any that were changed.

        Raises:
            OSError: A file cannot be replaced. Unless `is_committed`, the earlier outputs and the
                staged files are unchanged, and `commit` can be called again.
        """
        self._finish_swap()
        new_entries = [
            ManifestEntry(name, compute_sha256(self.staging_directory / name))
            for name in list_files(self.staging_directory)
        ]
        obsolete_names = OutputDirectory(self._directory).find_outputs(self._patterns)
        names = {*obsolete_names, *(entry.path for entry in new_entries)}
        for name in names:
            require_regular_file(self._directory / name)
        # With both versions in the manifest, it is valid on either side of the commit point.
        append_entries(self._directory, new_entries)
        try:
            self._swap.commit_files(obsolete_names)
        except PermissionError as error:
            raise PermissionError(
                error.errno,
                f"cannot replace the earlier results: {error.strerror}. Close any program that has "
                "this file open and run the command again, or choose another output directory",
                error.filename,
            ) from error
        finally:
            self.is_committed = self._swap.is_committed
            self._finish_swap()
        with suppress(OSError):  # the superseded entries are harmless
            self._compact_manifest(names, new_entries)

    def clean_up(self) -> None:
        """Complete or roll back an interrupted commit, and delete the remaining staged files."""
        self._finish_swap()
        delete_tree(self.staging_directory)
        delete_tree(self._work_directory / MANIFEST_NAME)

    def _finish_swap(self) -> None:
        if not self._swap.is_in_progress:
            return
        self._swap.resolve_files()
        self._back_up_changed_files()
        self._swap.delete_state()

    def _back_up_changed_files(self) -> None:
        """Delete the replaced files that match the manifest, and keep the rest as a backup.

        The files are compared after they were replaced, so that no edit can follow the comparison.
        """
        old_directory = self._swap.old_directory
        entries = set(read_entries(self._directory))
        changed_names = []
        for name in list_files(old_directory):
            if name != MANIFEST_NAME and not _delete_if_unchanged(old_directory, name, entries):
                changed_names.append(name)
        if not changed_names:
            return
        append_entries(old_directory, map(ManifestEntry, changed_names))  # discovery skips them
        stems = generate_numbered_stems(f"backup-{datetime.now():%Y-%m-%d-%H%M%S}")
        backup_name = next(stem for stem in stems if not os.path.lexists(self._directory / stem))
        old_directory.rename(self._directory / backup_name)
        self.warnings.append(
            WarningMessage(
                "outputs-backed-up",
                "Moved the earlier outputs that may have been edited to "
                f"{self._directory / backup_name}: {format_name_list(changed_names)}.",
            )
        )

    def _compact_manifest(self, replaced_names: set[str], new_entries: list[ManifestEntry]) -> None:
        entries = [
            entry for entry in read_entries(self._directory) if entry.path not in replaced_names
        ]
        append_entries(self._work_directory, dict.fromkeys(entries + new_entries))
        (self._work_directory / MANIFEST_NAME).replace(self._directory / MANIFEST_NAME)


@contextmanager
def open_transaction(directory: Path, output_set: OutputSet) -> Iterator[OutputTransaction]:
    """Recover from any interrupted run, and yield a transaction with an empty staging directory.

    Args:
        directory: The output directory. It is created if necessary.
        output_set: The outputs to replace.

    Raises:
        TasselError: Another run of the same command is writing to `directory`.
        OSError: A write failed.
    """
    transaction = OutputTransaction(directory, output_set)
    with _lock_for_writing(_get_work_directory(directory, output_set)):
        transaction.clean_up()
        try:
            transaction.staging_directory.mkdir()
            yield transaction
        finally:
            transaction.clean_up()


@contextmanager
def stage_dataset(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose contents move into the empty `directory` on success.

    Unlike the outputs of a transaction, the files are inputs of later commands, so no manifest
    lists them. The exceptions are those of `open_transaction` and `OutputDirectory.require_empty`.
    """
    OutputDirectory(directory).require_empty()
    # A subdirectory, because a mount point or the working directory cannot be replaced.
    staging_directory = directory / ".tassel-staging" / "new"
    with _lock_for_writing(staging_directory.parent):
        delete_tree(staging_directory)  # left over from a killed run
        staging_directory.mkdir()
        try:
            yield staging_directory
            # Subdirectories move first, so that an index file never precedes its contents.
            for path in sorted(staging_directory.iterdir(), key=Path.is_file):
                path.rename(directory / path.name)
        finally:
            delete_tree(staging_directory)


def recover_outputs(directory: Path, output_set: OutputSet) -> list[WarningMessage]:
    """Complete or roll back an interrupted commit, if any, and return the warnings of backups."""
    if not _get_work_directory(directory, output_set).exists():
        return []
    with open_transaction(directory, output_set) as transaction:
        return transaction.warnings


@contextmanager
def _lock_for_writing(work_directory: Path) -> Iterator[None]:
    """Lock `work_directory`, and add advice to the error of a full or read-only disk."""
    try:
        with lock_work_directory(work_directory):
            yield
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            advice = "Free some disk space and run the command again"
        elif error.filename == str(work_directory):
            advice = "Choose an output directory that is writable"
        else:
            raise
        reason = f"cannot write the results: {error.strerror}. {advice}"
        raise OSError(error.errno, reason, str(work_directory.parent)) from error


def _get_work_directory(directory: Path, output_set: OutputSet) -> Path:
    return directory / f".{output_set.command}"


def _delete_if_unchanged(directory: Path, name: str, entries: set[ManifestEntry]) -> bool:
    """Delete the file `name` if its digest is in `entries`, and return whether it was deleted."""
    path = directory / name
    with suppress(OSError):  # an unreadable or read-only file is backed up
        if not path.is_symlink() and is_unchanged(directory, name, entries):
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()  # keeps an empty subdirectory out of the backup
            return True
    return False
