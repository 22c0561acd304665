import signal
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from simulators.flights import CameraState, write_photo
from support import run_python
from tassel_edge import TasselError
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.field import count_field
from tassel_edge.field.ingest.extraction import ExtractionConfig, TaskResult
from tassel_edge.field.ingest.task_cache import TaskCache
from tassel_edge.field.ingest.tasks import PhotoTask
from tassel_edge.field.observation import SkippedInput
from tassel_edge.field.settings import Settings


def test_count_resumes_after_sigkill_with_same_result(
    survey_photos, expected_tassels_csv, executed_tasks, tmp_path
):
    script = """if True:
        import os, signal, sys
        from tassel_edge.field import count_field

        def kill_process(fraction):
            if fraction > 0.4:
                os.kill(os.getpid(), signal.SIGKILL)

        count_field(*sys.argv[1:], backend="onnxruntime", on_progress=kill_process)
    """
    source = survey_photos[0].parent
    assert run_python(script, source, tmp_path).returncode == -signal.SIGKILL

    count_field(source, tmp_path, backend="onnxruntime")

    assert 0 < len(executed_tasks) <= len(survey_photos) / 2
    assert (tmp_path / "tassels.csv").read_text() == expected_tassels_csv


def test_rerun_executes_only_invalidated_tasks(maize, executed_tasks, tmp_path):
    def write_survey_photo(name, east_m):
        camera = CameraState(east_m, 3.5, size_wh=(320, 240))
        write_photo(tmp_path / name, maize.render_image(camera), camera)

    def count_executed_tasks(**options):
        executed_tasks.clear()
        count_field(tmp_path, tmp_path / "out", scout=True, **options)
        return len(executed_tasks)

    write_survey_photo("a.jpg", 5)
    write_survey_photo("b.jpg", 5.4)
    assert count_executed_tasks() == 2
    assert count_executed_tasks(canopy_height_m=2) == 0
    assert count_executed_tasks(threshold=0.5) == 2
    write_survey_photo("b.jpg", 5.8)
    assert count_executed_tasks() == 1


def test_job_with_newer_format_version_is_rejected(survey_photos, tmp_path):
    with closing(sqlite3.connect(tmp_path / "job.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")

    with pytest.raises(TasselError, match="newer release") as error:
        count_field(survey_photos[0], tmp_path)

    assert error.value.path == tmp_path / "job.sqlite"


def use_cache(path, task_name):
    """Open the job at `path`, load any earlier result of a task, and save one of 100 kB."""
    task = PhotoTask(path.with_name(task_name))
    config = ExtractionConfig(DetectorConfig(), Settings().camera_overrides)
    with closing(TaskCache(path, config, "0")) as cache:
        if cache.has_result(task):
            cache.load_skipped_inputs(task)
            cache.load_observations(task)
        cache.save_result(task, TaskResult([], [], [SkippedInput(task_name, "x" * 100_000)]))


@pytest.mark.parametrize(
    "statement", ["PRAGMA max_page_count = 1", "PRAGMA query_only = ON"], ids=["full", "read-only"]
)
def test_unwritable_job_is_not_reported_as_corrupt(tmp_path, monkeypatch, statement):
    path = tmp_path / "job.sqlite"
    use_cache(path, "a.jpg")

    class UnwritableConnection(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.execute(statement)

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=UnwritableConnection))
        with pytest.raises(TasselError, match="is writable, has free disk space") as error:
            use_cache(path, "b.jpg")

    assert error.value.path == path
    assert "delete" not in error.value.reason.lower()
    use_cache(path, "b.jpg")


@pytest.mark.parametrize("corrupt_part", ["header", "page", "value"])
def test_corrupt_job_is_reported_with_advice_that_works(tmp_path, corrupt_part):
    path = tmp_path / "job.sqlite"
    use_cache(path, "a.jpg")
    if corrupt_part == "value":
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("INSERT INTO sightings SELECT key, 0, x'504b0304', NULL FROM parts")
    else:
        with path.open("r+b") as file:
            file.seek(0 if corrupt_part == "header" else 4096)
            file.write(bytes(4096))

    with pytest.raises(TasselError, match=r"corrupt: .* Delete it") as error:
        use_cache(path, "a.jpg")

    error.value.path.unlink()
    use_cache(path, "a.jpg")
