"""A simulated GPU. Enqueued work runs only on synchronization; until then its outputs are NaN."""

import itertools
import threading
from dataclasses import dataclass, field

import numpy as np

PRIMARY_CONTEXT = 1
APPLICATION_CONTEXT = 2  # one that the calling application created
INFERENCE_MS = 0.25  # the time that CUDA events measure for each inference


@dataclass
class FakeStream:
    pending_work: list = field(default_factory=list)
    captured_work: list | None = None  # None unless a graph capture is in progress
    is_capture_invalidated: bool = False


class FakeGpu:
    """The driver state that the fake CUDA and TensorRT modules share."""

    def __init__(self):
        # Settings that tests change.
        self.name = "GeForce RTX 3090"
        self.capability = 8, 6
        self.expected_context = PRIMARY_CONTEXT
        self.rejected_shapes = set()
        self.pending_failure_count = 0  # this many of the next inferences fail
        self.can_capture_graphs = True
        self.transform_output = lambda output: output

        # State that tests inspect.
        self.resources = {}  # handle: (resource type, value)
        self.allocation_count = 0
        self.graph_launch_count = 0
        self.overlapped_upload_count = 0
        self.inference_count = 0
        self.context_retain_count = 0

        self._violations = []
        self._context_stacks = {}  # by thread
        self._handles = itertools.count(1 << 20, 1 << 32)

    @property
    def context_stack(self):
        return self._context_stacks.setdefault(threading.current_thread(), [])

    def check_invariant(self, condition, message):
        """Raise unless `condition` holds, and record `message`, as `__del__` cannot raise."""
        if not condition:
            self._violations.append(message)
            raise AssertionError(message)

    def check_context(self):
        is_current = self.context_stack[-1:] == [self.expected_context]
        self.check_invariant(is_current, "the expected context is not current")

    def assert_no_leaks_or_violations(self):
        assert self._violations == []
        assert [resource_type for resource_type, _ in self.resources.values()] == [], "leaked"
        assert not any(self._context_stacks.values()), "a context was not popped"
        assert self.context_retain_count == 0

    def create_resource(self, resource_type, value=None, handle=None):
        self.check_context()
        handle = handle or next(self._handles)
        self.resources[handle] = resource_type, value
        return handle

    def get_resource(self, resource_type, handle):
        self.check_context()
        actual_type, value = self.resources.get(handle, (None, None))
        self.check_invariant(actual_type == resource_type, f"invalid {resource_type} {handle}")
        return value

    def list_resources(self, resource_type):
        return [
            value for actual_type, value in self.resources.values() if actual_type == resource_type
        ]

    def destroy_resource(self, resource_type, handle):
        self.get_resource(resource_type, handle)
        if resource_type in {"device memory", "pinned memory"}:
            self.check_invariant(
                not self.list_resources("execution context"),
                "memory was freed before an execution context",
            )
            self.check_invariant(not self._has_pending_work(), "memory was freed while in use")
        del self.resources[handle]

    def allocate_memory(self, memory_type, byte_count):
        self.allocation_count += 1
        memory = np.empty(byte_count, np.uint8)
        handle = memory.ctypes.data if memory_type == "pinned memory" else None
        return self.create_resource(memory_type, memory, handle)

    def get_memory(self, memory_type, address, byte_count):
        memory = self.get_resource(memory_type, address)
        self.check_invariant(
            0 < byte_count <= len(memory), f"accessed {byte_count} of {len(memory)} allocated bytes"
        )
        return memory[:byte_count]

    def enqueue_work(self, stream_handle, work):
        stream = self.get_resource("stream", stream_handle)
        if stream.captured_work is None:
            stream.pending_work.append(work)
        else:
            stream.captured_work.append(work)

    def enqueue_upload(self, device_address, host_address, byte_count, stream_handle):
        source = self.get_memory("pinned memory", host_address, byte_count)
        destination = self.get_memory("device memory", device_address, byte_count)
        snapshot = source.copy()
        if self._has_pending_work():
            self.overlapped_upload_count += 1

        def copy_memory():
            is_unchanged = np.array_equal(source, snapshot)
            self.check_invariant(is_unchanged, "an input was modified before its upload")
            destination[:] = source

        self.enqueue_work(stream_handle, copy_memory)

    def enqueue_download(self, host_address, device_address, byte_count, stream_handle):
        source = self.get_memory("device memory", device_address, byte_count)
        destination = self.get_memory("pinned memory", host_address, byte_count)
        destination[:] = 255  # NaN as float32
        self.enqueue_work(stream_handle, lambda: np.copyto(destination, source))

    def record_event(self, event_handle, stream_handle):
        timestamps = self.get_resource("event", event_handle)
        timestamps.clear()
        self.enqueue_work(stream_handle, lambda: timestamps.append(self.inference_count))

    def get_elapsed_ms(self, start_handle, end_handle):
        start_timestamps = self.get_resource("event", start_handle)
        end_timestamps = self.get_resource("event", end_handle)
        timestamps = start_timestamps + end_timestamps
        self.check_invariant(len(timestamps) == 2, "an event was read before it completed")
        return INFERENCE_MS * (timestamps[1] - timestamps[0])

    def synchronize_stream(self, stream_handle):
        stream = self.get_resource("stream", stream_handle)
        self.check_invariant(stream.captured_work is None, "synchronized during a graph capture")
        while stream.pending_work:
            work = stream.pending_work.pop(0)
            work()

    def _has_pending_work(self):
        return any(stream.pending_work for stream in self.list_resources("stream"))
