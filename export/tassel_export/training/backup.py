"""Backups of the checkpoints that a new run in the same output directory would overwrite."""

import shutil
from pathlib import Path

from tassel_edge.io.unique_names import UniqueNameAllocator

_BACKUP_DIRECTORY_NAME = "previous"


def back_up_checkpoint(path: Path) -> Path:
    """Copy `path` into the subdirectory `previous/` under an unused name, and return the copy."""
    backup_directory = path.parent / _BACKUP_DIRECTORY_NAME
    backup_directory.mkdir(exist_ok=True)
    allocator = UniqueNameAllocator(backup.stem for backup in backup_directory.iterdir())
    backup_path = backup_directory / f"{allocator.allocate_stem(path.stem)}{path.suffix}"
    shutil.copy2(path, backup_path)
    return backup_path
