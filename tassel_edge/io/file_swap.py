"""Replacing several files of a directory as one operation, which survives a kill at any point.

The work directory is a subdirectory of the target directory. It contains:

    new/      The staged files.
    old/      The files that they replace.
    current   A symbolic link to old/.
    next      A symbolic link to new/. Renaming it to `current` is the commit point.

1. Detach: each file is hard-linked into old/, and replaced by a symbolic link through `current`.
2. Commit: `next` replaces `current`, which switches all the links from old/ to new/ at once.
3. Resolve: the files that `current` refers to are renamed over their links. Before the commit
   point this rolls back, and after it this rolls forward. It is idempotent.

A reader therefore always finds all the old files or all the new files at their usual paths.

Without links (Windows, FAT, exFAT), `current` and `next` are empty files, and step 1 renames each
file into old/. The marker file is the first to be detached and the last to be resolved, so it
exists only beside a complete set. While it is missing, the target directory has a subset of one
set, never files of both, and a complete set is in new/ (step 1) or in old/ (step 3).
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from tassel_edge.io.files import delete_tree, list_files, sync_directory, sync_file

# On Windows, links need a privilege, and only a rename detects that Excel has a file open.
_CAN_USE_LINKS = os.name == "posix"


class FileSwap:
    """The state of one replacement, which is stored entirely in `work_directory`.

    Args:
        work_directory: A subdirectory of the target directory. The caller holds its lock.
        marker_name: The file whose presence shows that a set is complete.

    Attributes:
        new_directory: The directory in which the caller stages files.
        old_directory: After `resolve_files`, the files that are no longer in the target directory.
    """

    def __init__(self, work_directory: Path, marker_name: str) -> None:
        self.new_directory = work_directory / "new"
        self.old_directory = work_directory / "old"
        self._work_directory = work_directory
        self._target_directory = work_directory.parent
        self._link_directory = work_directory / "links"
        self._current_pointer = work_directory / "current"
        self._next_pointer = work_directory / "next"
        self._marker_name = marker_name

    @property
    def is_in_progress(self) -> bool:
        paths = self.old_directory, self._link_directory, self._current_pointer, self._next_pointer
        return any(map(os.path.lexists, paths))

    @property
    def is_committed(self) -> bool:
        return os.path.lexists(self._current_pointer) and not os.path.lexists(self._next_pointer)

    def commit_files(self, obsolete_names: Iterable[str]) -> None:
        """Run steps 1 and 2. Call `resolve_files` afterward, even if this raises an exception.

        Args:
            obsolete_names: The files to remove from the target directory if they are not staged.
        """
        new_names = list_files(self.new_directory)
        names = self._sort_marker_last({*new_names, *obsolete_names})[::-1]
        old_names = [name for name in names if os.path.lexists(self._target_directory / name)]
        for name in new_names:
            sync_file(self.new_directory / name)

        has_links = self._create_links(names, old_names)
        if not has_links:
            self._next_pointer.touch()
            self._current_pointer.touch()
        _create_parents(self._target_directory, new_names)
        _create_parents(self.old_directory, old_names)
        self._sync_directories(names)

        if has_links:
            for name in names:
                (self._link_directory / name).replace(self._target_directory / name)
        else:
            for name in old_names:
                (self._target_directory / name).replace(self.old_directory / name)
        self._sync_directories(names)
        self._next_pointer.replace(self._current_pointer)

    def resolve_files(self) -> None:
        """Run step 3. A file that the user saved after an interruption stays at its path."""
        source_directory = self.new_directory if self.is_committed else self.old_directory
        source_names = self._sort_marker_last(list_files(source_directory))
        names = {*list_files(self.old_directory), *list_files(self.new_directory)}
        sync_directory(self._work_directory)

        _create_parents(self._target_directory, source_names)
        for name in source_names:
            source_path = source_directory / name
            path = self._target_directory / name
            if self._is_link(name) or not os.path.lexists(path):
                source_path.replace(path)
            elif not self.is_committed and os.path.samestat(source_path.lstat(), path.lstat()):
                source_path.unlink()  # a hard link to a file that was not detached yet
        for name in filter(self._is_link, names):  # the files that only the other set has
            (self._target_directory / name).unlink()
        for subdirectory in {Path(name).parent for name in names} - {Path()}:
            with suppress(OSError):  # it is not empty
                (self._target_directory / subdirectory).rmdir()
        self._sync_directories(names)

    def delete_state(self) -> None:
        """Delete everything except `new_directory`, in an order that preserves `is_committed`."""
        delete_tree(self.old_directory)
        sync_directory(self._work_directory)
        for path in self._current_pointer, self._next_pointer, self._link_directory:
            delete_tree(path)

    def _create_links(self, names: list[str], old_names: list[str]) -> bool:
        """Create all the links in the work directory, and return whether that is supported."""
        # A relative symbolic link of the user's would not resolve from old/.
        if not _CAN_USE_LINKS or any((self._target_directory / n).is_symlink() for n in old_names):
            return False
        _create_parents(self._link_directory, names)
        _create_parents(self.old_directory, old_names)
        try:
            self._next_pointer.symlink_to(self.new_directory.name)
            self._current_pointer.symlink_to(self.old_directory.name)
            for name in names:
                (self._link_directory / name).symlink_to(self._get_link_target(name))
            for name in old_names:
                os.link(self._target_directory / name, self.old_directory / name)
        except OSError:
            self.delete_state()
            return False
        return True

    def _get_link_target(self, name: str) -> Path:
        parents = [".."] * name.count("/")
        return Path(*parents, self._work_directory.name, self._current_pointer.name, name)

    def _is_link(self, name: str) -> bool:
        path = self._target_directory / name
        return path.is_symlink() and path.readlink() == self._get_link_target(name)

    def _sort_marker_last(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (name == self._marker_name, name))

    def _sync_directories(self, names: Collection[str]) -> None:
        """Make the renames so far durable, so that a power loss cannot reorder the steps."""
        roots = self.new_directory, self.old_directory, self._target_directory
        directories = {(root / name).parent for root in roots for name in names}
        for directory in filter(Path.is_dir, [*sorted(directories), self._work_directory]):
            sync_directory(directory)


def _create_parents(directory: Path, names: Iterable[str]) -> None:
    for parent in {(directory / name).parent for name in names}:
        parent.mkdir(parents=True, exist_ok=True)
