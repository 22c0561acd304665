"""Running tasks on a thread pool or on a dask.distributed cluster."""

import functools
import logging
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from tassel_edge.detector import Detector
from tassel_edge.detector_config import DetectorConfig
from tassel_edge.errors import TasselError
from tassel_edge.field.ingest.extraction import ExtractionConfig, TaskResult, run_task
from tassel_edge.field.ingest.tasks import Task
from tassel_edge.prefetch import Prefetcher
from tassel_edge.system import get_available_cpu_count

CompletedTask = tuple[Task, TaskResult]
_LOGGER = logging.getLogger(__name__)
_MAX_WORKER_COUNT = 8  # each worker keeps one photo or mosaic window in memory
_CONNECT_TIMEOUT_S = 10


def run_on_threads(
    tasks: Sequence[Task], config: ExtractionConfig
) -> Generator[CompletedTask, None, None]:
    """Yield each task with its result, in order. The workers share `config.detector.threads`."""
    if not tasks:
        return
    thread_count = config.detector.threads or get_available_cpu_count()
    worker_count = min(len(tasks), thread_count, _MAX_WORKER_COUNT)
    detector_config = replace(config.detector, threads=thread_count // worker_count)
    _LOGGER.debug("Using %d workers with %s threads each.", worker_count, detector_config.threads)
    idle_detectors: SimpleQueue[Detector] = SimpleQueue()

    def run_with_idle_detector(task: Task) -> CompletedTask:
        detector = idle_detectors.get()
        try:
            return task, run_task(task, detector, config.camera_overrides)
        finally:
            idle_detectors.put(detector)

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(worker_count, "tassel-count"))
        # The detectors close before the pool, which aborts the running tasks on an interrupt.
        for _ in range(worker_count):
            idle_detectors.put(stack.enter_context(Detector.from_config(detector_config)))
        futures = (pool.submit(run_with_idle_detector, task) for task in tasks)
        results = Prefetcher[CompletedTask](futures, 2 * worker_count)
        yield from stack.enter_context(closing(results))


def run_on_cluster(
    tasks: Sequence[Task], config: ExtractionConfig, scheduler: str
) -> Generator[CompletedTask, None, None]:
    """Yield each task with its result, in order of completion.

    Every worker needs tassel-edge, and the input files at the same paths. The scheduler reruns the
    tasks of a worker that terminates.
    """
    from distributed import Client, KilledWorker, as_completed

    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TasselError(f"Cannot connect to a dask scheduler at {scheduler}.") from error
    with client:
        futures = client.map(_run_task_on_worker, tasks, config=config, pure=False)
        completed_futures = as_completed(futures, loop=client.loop)
        del futures  # lets the cluster release each result after it is fetched
        try:
            yield from (future.result() for future in completed_futures)
        except KilledWorker as error:
            raise TasselError(
                f"Dask workers terminated repeatedly, possibly out of memory: {error}"
            ) from error


def _run_task_on_worker(task: Task, config: ExtractionConfig) -> CompletedTask:
    if not task.path.exists():
        raise TasselError(
            "the file does not exist on a dask worker. Every worker needs it at this path.",
            path=task.path,
        )
    model_path = Path(config.detector.model or "")
    model_mtime_ns = model_path.stat().st_mtime_ns if model_path.is_file() else None
    detector = _get_worker_detector(config.detector, model_mtime_ns)
    return task, run_task(task, detector, config.camera_overrides)


@functools.lru_cache(maxsize=1)
def _get_worker_detector(config: DetectorConfig, model_mtime_ns: int | None) -> Detector:
    """Return this process's detector. `model_mtime_ns` only invalidates the cache."""
    return Detector.from_config(replace(config, threads=config.threads or 1))
