"""Prefetching the items of an iterable on a background thread."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

_ItemT = TypeVar("_ItemT")
_JOIN_TIMEOUT_S = 1


class Prefetcher(Generic[_ItemT]):
    """An iterator that prefetches items, and preserves the order of items and exceptions.

    Args:
        items: The source iterable. A `Future` is replaced by its result, so that several items can
            be computed concurrently.
        depth: The maximum number of items that are fetched but not yet consumed.
    """

    def __init__(self, items: Iterable[_ItemT | Future[_ItemT]], depth: int) -> None:
        self._free_slots = threading.Semaphore(depth)
        self._queue: SimpleQueue[Future[_ItemT]] = SimpleQueue()
        self._peeked: Future[_ItemT] | None = None
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._fetch_items, name="tassel-prefetch", args=(items,), daemon=True
        )
        self._thread.start()

    def __iter__(self) -> Iterator[_ItemT]:
        return self

    def __next__(self) -> _ItemT:
        future = self._peeked or self._queue.get()
        self._peeked = None
        result = future.result()
        self._free_slots.release()
        return result

    def peek_item(self) -> _ItemT | None:
        """Return the next item without consuming it, or None if it is not ready or has failed."""
        if not self._peeked and not self._queue.empty():
            self._peeked = self._queue.get()
        if self._peeked and self._peeked.done() and not self._peeked.exception():
            return self._peeked.result()
        return None

    def close(self) -> None:
        """Stop prefetching. The join has a timeout, because a camera can block indefinitely."""
        self._is_closed = True
        self._free_slots.release()
        self._thread.join(timeout=_JOIN_TIMEOUT_S)

    def _fetch_items(self, items: Iterable[_ItemT | Future[_ItemT]]) -> None:
        try:
            iterator = iter(items)
            while self._free_slots.acquire() and not self._is_closed:
                item = next(iterator)
                if isinstance(item, Future):
                    self._queue.put(item)
                else:
                    completed: Future[_ItemT] = Future()
                    completed.set_result(item)
                    self._queue.put(completed)
        except BaseException as error:  # includes StopIteration, which ends the consumer's loop
            failed: Future[_ItemT] = Future()
            failed.set_exception(error)
            self._queue.put(failed)
