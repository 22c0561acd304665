import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from tassel_edge import TasselError
from tassel_edge.io.files import list_files
from tassel_edge.io.manifest import MANIFEST_NAME, read_entries
from tassel_edge.io.output_directory import OutputDirectory
from tassel_edge.io.output_transaction import (
    OutputSet,
    open_transaction,
    recover_outputs,
    stage_dataset,
)
from tassel_edge.media.discovery import IMAGE_SUFFIXES, find_files

OUTPUTS = OutputSet("command", "marker.json", ("marker.json", "*.csv", "*/*.jpg"))
OLD_FILES = {"marker.json": "old", "table.csv": "old", "old/a.jpg": "old"}
NEW_FILES = {"marker.json": "new", "table.csv": "new", "new/a.jpg": "new"}
EDITED_FILES = OLD_FILES | {"table.csv": "edited"}
FILE_OPERATIONS = {
    Path: ["iterdir", "mkdir", "open", "rename", "replace", "symlink_to", "touch"],
    os: ["fsync", "link", "rmdir", "unlink"],
}


class SimulatedKill(BaseException):
    pass


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=[True, False], ids=["links", "no-links"])
def has_links(request, monkeypatch):
    """Whether the file system has links. FAT and exFAT do not."""

    def fail_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not request.param:
        monkeypatch.setattr(Path, "symlink_to", fail_link)
    elif os.name != "posix":
        pytest.skip("links are used only on POSIX")
    return request.param


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def commit_files(directory, files, output_set=OUTPUTS):
    with open_transaction(directory, output_set) as transaction:
        write_files(transaction.staging_directory, files)
        transaction.commit()
    return transaction.warnings


def read_files(directory):
    """Return the text of each file that a reader can open, except for hidden files and backups."""
    return {
        name: (directory / name).read_text()
        for name in list_files(directory)
        if not name.startswith((".", "backup-")) and (directory / name).exists()
    }


def read_backups(directory):
    return [read_files(path) for path in sorted(directory.glob("backup-*"))]


def inject_faults(patch, operation_index, is_kill):
    """Fail one file operation or, for a kill, all from that one on. Return the operation count."""
    operation_counter = itertools.count()

    def wrap_operation(operation):
        def run_operation(*arguments, **options):
            index = next(operation_counter)
            if is_kill and index >= operation_index:
                raise SimulatedKill
            if index == operation_index:
                raise OSError(errno.ENOSPC, "No space left on device")
            return operation(*arguments, **options)

        return run_operation

    for owner, names in FILE_OPERATIONS.items():
        for name in names:
            patch.setattr(owner, name, wrap_operation(getattr(owner, name)))
    return operation_counter


def generate_interrupted_directories(directory, is_kill):
    """Yield `directory` after each possible failure of replacing EDITED_FILES with NEW_FILES."""
    commit_files(directory, OLD_FILES)
    initial_files = EDITED_FILES | {MANIFEST_NAME: (directory / MANIFEST_NAME).read_text()}
    for operation_index in itertools.count():
        shutil.rmtree(directory)
        directory.mkdir()
        write_files(directory, initial_files)
        with pytest.MonkeyPatch.context() as patch:
            operation_counter = inject_faults(patch, operation_index, is_kill)
            try:
                commit_files(directory, NEW_FILES)
                has_succeeded = True
            except (OSError, SimulatedKill):
                has_succeeded = False
        if next(operation_counter) <= operation_index:
            return
        assert not has_succeeded or read_files(directory) == NEW_FILES
        yield directory


@pytest.mark.parametrize("is_kill", [True, False], ids=["kill", "full-disk"])
def test_failure_at_every_file_operation_leaves_complete_result(tmp_path, has_links, is_kill):
    outcomes = []
    for directory in generate_interrupted_directories(tmp_path, is_kill):
        files = read_files(directory)
        if files not in (EDITED_FILES, NEW_FILES):
            assert is_kill
            assert not has_links
            assert "marker.json" not in files
            assert files.items() < EDITED_FILES.items() or files.items() < NEW_FILES.items()
            assert (
                read_files(directory / ".command/old") == EDITED_FILES
                or read_files(directory / ".command/new") == NEW_FILES
            )
        assert {directory / name for name in files} <= OutputDirectory(directory).read_manifest()

        recover_outputs(directory, OUTPUTS)

        files = read_files(directory)
        backed_up_tables = [backup["table.csv"] for backup in read_backups(directory)]
        assert (files, backed_up_tables) in [(EDITED_FILES, []), (NEW_FILES, ["edited"])]
        assert [path.name for path in directory.glob(".*")] == [MANIFEST_NAME]
        assert not any(path.is_symlink() for path in directory.rglob("*"))
        outcomes.append(files)
    assert outcomes.count(EDITED_FILES) > 20
    assert outcomes.count(NEW_FILES) > 20


@pytest.mark.parametrize("kill_destination", ["current", "table.csv"])
def test_file_saved_after_kill_is_preserved(tmp_path, has_links, monkeypatch, kill_destination):
    """The kill is at the commit point, or at the first rename onto table.csv."""
    commit_files(tmp_path, OLD_FILES)
    replace_path = Path.replace

    with monkeypatch.context() as patch:

        def replace_or_kill(path, destination):
            if destination.name == kill_destination:
                inject_faults(patch, 0, is_kill=True)
                raise SimulatedKill
            return replace_path(path, destination)

        patch.setattr(Path, "replace", replace_or_kill)
        with pytest.raises(SimulatedKill):
            commit_files(tmp_path, NEW_FILES)
    (tmp_path / "table.csv").unlink(missing_ok=True)
    (tmp_path / "table.csv").write_text("saved")

    commit_files(tmp_path, NEW_FILES)

    assert read_files(tmp_path) == NEW_FILES
    assert read_backups(tmp_path) == [{"table.csv": "saved"}]


def test_unchanged_outputs_are_replaced_without_backup(tmp_path, has_links):
    commit_files(tmp_path, OLD_FILES)
    commit_files(tmp_path, {"chart.png": "other"}, OutputSet("other", "chart.png", ()))
    write_files(tmp_path, {"user.csv": "user"})

    assert commit_files(tmp_path, NEW_FILES) == []

    assert read_files(tmp_path) == NEW_FILES | {"chart.png": "other", "user.csv": "user"}
    assert read_backups(tmp_path) == []
    assert not (tmp_path / "old").exists()
    assert sorted(entry.path for entry in read_entries(tmp_path)) == [
        "chart.png",
        *sorted(NEW_FILES),
    ]


def test_each_edit_gets_backup_that_discovery_skips(tmp_path, has_links):
    commit_files(tmp_path, OLD_FILES)
    edits = [{"old/a.jpg": "OLD", "table.csv": "first"}, {"table.csv": "second"}]

    for edit in edits:
        write_files(tmp_path, edit)
        (warning,) = commit_files(tmp_path, NEW_FILES)

        assert warning.kind == "outputs-backed-up"
        assert f"{max(tmp_path.glob('backup-*'))}: {', '.join(edit)}." in warning
    assert read_backups(tmp_path) == edits
    assert find_files(tmp_path, IMAGE_SUFFIXES) == []


def test_outputs_of_release_without_digests_are_backed_up_unless_identical(tmp_path):
    write_files(tmp_path, OLD_FILES | {"marker.json": "new"})
    (tmp_path / MANIFEST_NAME).write_bytes(b"table.csv\r\nold/a.jpg\nmarker.json\ncurves.png\n")

    commit_files(tmp_path, NEW_FILES)

    assert read_files(tmp_path) == NEW_FILES
    assert read_backups(tmp_path) == [{"table.csv": "old", "old/a.jpg": "old"}]
    assert tmp_path / "curves.png" in OutputDirectory(tmp_path).read_manifest()


def test_symbolic_link_of_user_is_backed_up_and_its_target_is_unchanged(tmp_path):
    directory = tmp_path / "output"
    commit_files(directory, OLD_FILES)
    (directory / "table.csv").rename(tmp_path / "target.csv")
    (directory / "table.csv").symlink_to(tmp_path / "target.csv")

    commit_files(directory, NEW_FILES)

    assert read_files(directory) == NEW_FILES
    assert read_backups(directory) == [{"table.csv": "old"}]
    assert (tmp_path / "target.csv").read_text() == "old"


@pytest.mark.parametrize("open_name", OLD_FILES)
def test_file_open_in_excel_rolls_back_until_it_is_closed(tmp_path, monkeypatch, open_name):
    """On Windows, a file that is open without FILE_SHARE_DELETE cannot be renamed or replaced."""
    monkeypatch.setattr("tassel_edge.io.file_swap._CAN_USE_LINKS", False)
    commit_files(tmp_path, OLD_FILES)
    replace_path = Path.replace

    def replace_unless_open(path, destination):
        if tmp_path / open_name in (path, destination):
            raise PermissionError(errno.EACCES, "The file is in use", str(path))
        return replace_path(path, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_open)
        with pytest.raises(PermissionError, match="Close any program") as raised:
            commit_files(tmp_path, NEW_FILES)

    assert raised.value.filename == str(tmp_path / open_name)
    assert read_files(tmp_path) == OLD_FILES
    assert commit_files(tmp_path, NEW_FILES) == []


def test_concurrent_run_is_refused_and_does_not_delete_staged_files(tmp_path):
    with open_transaction(tmp_path, OUTPUTS) as transaction:
        write_files(transaction.staging_directory, NEW_FILES)
        with pytest.raises(TasselError, match="another run") as raised:
            recover_outputs(tmp_path, OUTPUTS)
        transaction.commit()

    assert raised.value.path == tmp_path
    assert read_files(tmp_path) == NEW_FILES


def test_full_disk_error_names_output_directory(tmp_path):
    with pytest.raises(OSError, match="Free some") as raised, open_transaction(tmp_path, OUTPUTS):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_stage_dataset_moves_files_on_success(tmp_path):
    with stage_dataset(tmp_path) as staging_directory:
        (staging_directory / "images").mkdir()
        (staging_directory / "data.yaml").touch()
        assert not (tmp_path / "data.yaml").exists()

    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.yaml", "images"]


def test_stage_dataset_discards_files_on_exception(tmp_path):
    def interrupt_staging():
        with stage_dataset(tmp_path) as staging_directory:
            (staging_directory / "data.yaml").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt_staging()

    assert sorted(path.name for path in tmp_path.iterdir()) == []


def test_stage_dataset_deletes_files_of_killed_run(tmp_path):
    (tmp_path / ".tassel-staging/new/images").mkdir(parents=True)

    with stage_dataset(tmp_path) as staging_directory:
        (staging_directory / "data.yaml").touch()

    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.yaml"]


def test_stage_dataset_advises_on_full_disk(tmp_path):
    with pytest.raises(OSError, match="Free some") as raised, stage_dataset(tmp_path):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert raised.value.filename == str(tmp_path)
