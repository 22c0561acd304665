"""A bounded queue for a consumer that can be slower than its producer."""

import threading
from collections import deque
from typing import Generic, TypeVar

_ItemT = TypeVar("_ItemT")


class DropOldestQueue(Generic[_ItemT]):
    """A thread-safe FIFO queue that drops its oldest item when full, so `put` never blocks.

    Attributes:
        dropped_count: The number of items that `put` has dropped.
    """

    def __init__(self, max_size: int) -> None:
        self.dropped_count = 0
        self._items: deque[_ItemT] = deque(maxlen=max_size)
        self._condition = threading.Condition()
        self._is_closed = False

    @property
    def is_exhausted(self) -> bool:
        """Whether the queue is closed and empty."""
        return self._is_closed and not self._items

    def put(self, item: _ItemT) -> None:
        """Append `item`, unless the queue is closed."""
        with self._condition:
            if self._is_closed:
                return
            if self._is_full():
                self.dropped_count += 1
            self._items.append(item)
            self._condition.notify_all()

    def get(self, timeout_s: float | None = None) -> _ItemT | None:
        """Remove and return the oldest item, or return None on timeout or if `is_exhausted`."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._is_closed, timeout_s)
            self._condition.notify_all()
            return self._items.popleft() if self._items else None

    def wait_until_not_full(self) -> None:
        """Block until `put` would drop no item, or the queue is closed."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_full() or self._is_closed)

    def close(self) -> None:
        """Ignore later items, and wake the blocked threads. Queued items remain available."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _is_full(self) -> bool:
        return len(self._items) == self._items.maxlen
