"""A group of threads with shared error handling and shutdown."""

import threading
import time
from collections.abc import Callable

# The most that the wait for the threads without a timeout deducts from the others' timeouts.
_MAX_TIMEOUT_DEDUCTION_S = 1


class ThreadGroup:
    """Daemon threads in which any exception calls `on_error` and is stored for the owner."""

    def __init__(self, on_error: Callable[[], object]) -> None:
        self._on_error = on_error
        self._join_timeouts_s: dict[threading.Thread, float | None] = {}
        self._errors: list[BaseException] = []

    def has_current_thread(self) -> bool:
        """Return whether the calling thread belongs to this group."""
        return threading.current_thread() in self._join_timeouts_s

    def start_thread(
        self,
        name: str,
        target: Callable[[], object],
        *,
        on_exit: Callable[[], object] | None = None,
        join_timeout_s: float | None = None,
    ) -> None:
        """Run `target` on a new thread.

        Args:
            name: The thread's name, without the prefix "tassel-".
            target: The function to run.
            on_exit: Called on the thread after `target` returns or raises.
            join_timeout_s: The time after which `join` leaves the thread running. If None, `join`
                has no timeout for this thread.
        """

        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                self._errors.append(error)
                self._on_error()
            finally:
                if on_exit is not None:
                    on_exit()

        thread = threading.Thread(target=run_target, name=f"tassel-{name}", daemon=True)
        self._join_timeouts_s[thread] = join_timeout_s
        thread.start()

    def join(self) -> None:
        """Wait for the threads without a timeout, then for the others, whose timeouts overlap."""
        start_s = time.monotonic()
        for thread, timeout_s in self._join_timeouts_s.items():
            if timeout_s is None:
                thread.join()
        # The other threads may exit only after those, so a slow last frame must not time them out.
        start_s = max(start_s, time.monotonic() - _MAX_TIMEOUT_DEDUCTION_S)
        for thread, timeout_s in self._join_timeouts_s.items():
            if timeout_s is not None:
                thread.join(max(0, start_s + timeout_s - time.monotonic()))

    def raise_pending_error(self) -> None:
        """Raise the first stored exception, if any, and discard all of them."""
        errors = self._errors
        self._errors = []
        if errors:
            raise errors[0]
