"""Measuring the time of each inference stage."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Stage = Literal[
    "read file", "scale search", "preprocess", "network", "decode boxes", "nms", "quality"
]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StageTimer:
    """Accumulates elapsed time by stage.

    Attributes:
        seconds: The cumulative time, by stage name.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._is_running = False

    @contextmanager
    def measure_stage(self, name: Stage) -> Iterator[None]:
        """Add the block's elapsed time to stage `name`, or to the outer stage if it is nested."""
        if self._is_running:
            yield
            return
        self._is_running = True
        start_s = time.perf_counter()
        try:
            yield
        finally:
            self._is_running = False
            self.seconds[name] += time.perf_counter() - start_s
