"""The `Detector` class, which is the public entry point of the runtime."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from tassel_edge.array_types import UInt8Array
from tassel_edge.backends.registry import open_backend
from tassel_edge.detections import Detections
from tassel_edge.detector_config import DetectorConfig, validate_threshold
from tassel_edge.errors import TasselError
from tassel_edge.inference.scale_selection import StreamScale
from tassel_edge.inference.square_pixels import resample_to_square_pixels, resize_detections
from tassel_edge.media.image_pyramid import ImagePyramid
from tassel_edge.model_loader import load_model
from tassel_edge.model_metadata import Precision
from tassel_edge.prefetch import Prefetcher
from tassel_edge.system import get_available_cpu_count

ImageSource = str | os.PathLike[str] | UInt8Array | ImagePyramid | Callable[[], ImagePyramid]
_LoadResult = ImagePyramid | TasselError
_MIN_PREFETCH_DEPTH = 2
_MAX_PREFETCH_DEPTH = 8  # limits memory use, because each prefetched image is already decoded


class Detector:
    """Detects tassels in images of any size and scale.

    Threads can share a detector; their calls are serialized. Use it as a context manager, or call
    `close`, to release the backend.

    Args:
        model: An ONNX file from `tassel-export` or Ultralytics, an engine from `tassel-build`, or
            the name of a bundled model. The default is `swift`.
        backend: A name from `tassel-bench --list-backends`. `auto` selects the cached engine for
            this GPU if there is one, and otherwise the fastest CPU backend that is correct.
        threshold: The minimum score of a detection, in (0, 1]. The default is the model's
            threshold, which is calibrated for unbiased counts.
        tassel_px: The tassel size in source pixels, as the square root of the box area. By default
            it is estimated for each image. Ultralytics models do not support it.
        threads: The number of inference threads. The default is one per available CPU core.
        window_px: The tile size in source pixels, for Ultralytics models only. By default they
            process the full image, letterboxed.

    Attributes:
        config: The constructor's arguments.
        model_path: The ONNX file or TensorRT engine that runs.
        info: The model's metadata.
        threshold: The minimum score that applies when a call does not pass one.
        warnings: Warnings about the configuration, such as `idle-gpu`. Warnings about an image
            are in `Detections.warnings`.
        stage_timer: The cumulative time of each inference stage.

    Raises:
        SettingError: An argument is out of range, or does not apply to the model.
        ModelError: The model is missing, corrupt or in an unsupported format.
        BackendUnavailableError: The backend cannot run the model on this machine.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        backend: str = "auto",
        threshold: float | None = None,
        tassel_px: float | None = None,
        threads: int | None = None,
        window_px: int | None = None,
    ) -> None:
        self.config = DetectorConfig(
            model=model,
            backend=backend,
            threshold=threshold,
            tassel_px=tassel_px,
            threads=threads,
            window_px=window_px,
        )
        artifact = load_model(model, backend)
        artifact.validate_scale_options(tassel_px, window_px)
        self.model_path = artifact.path
        self.info = artifact.info
        self.warnings = artifact.warnings
        self.threshold = threshold or self.info.threshold
        self._backend = open_backend(backend, self.model_path, self.info, threads)
        self._predictor = artifact.create_predictor(self._backend, tassel_px, window_px)
        self.stage_timer = self._predictor.stage_timer
        self._lock = threading.Lock()
        self._is_closed = False

    @classmethod
    def from_config(cls, config: DetectorConfig) -> "Detector":
        """Create a detector from the arguments in `config`."""
        return cls(**asdict(config))

    @property
    def backend(self) -> str:
        """The name of the backend in use, which is never `auto`."""
        return self._backend.name

    @property
    def precision(self) -> Precision:
        """The precision of the arithmetic in use. A CPU can run an FP16 model in FP32."""
        return self._backend.precision

    @property
    def class_names(self) -> tuple[str, ...]:
        """The model's class names, indexed by `Detections.class_ids`."""
        return self.info.class_names

    def detect(
        self,
        source: ImageSource,
        *,
        threshold: float | None = None,
        stream_scale: StreamScale | None = None,
    ) -> Detections:
        """Return the detections in one image. Only `stream_scale` carries state between calls.

        Args:
            source: An image file, a uint8 array in BGR or grayscale, an `ImagePyramid`, or a
                function that returns one.
            threshold: Overrides the detector's threshold. It does not affect scale estimation.
            stream_scale: The scale state of a video. Frames that are passed with the same object
                share one scale estimate.

        Raises:
            MediaError: `source` cannot be read, or exceeds a size limit.
            TooCoarseError: The ground sample distance (GSD) is too large to resolve tassels.
        """
        validate_threshold(threshold)
        with self._lock:
            self._require_open()
            with self.stage_timer.measure_stage("read file"):
                image = self._load_image(source, stream_scale)
            finish_detection = self._begin_detection(image, threshold, stream_scale)
            return finish_detection()

    def stream(
        self, frames: Iterable[ImageSource], *, threshold: float | None = None
    ) -> Iterator[Detections]:
        """Yield the detections in each frame, in order, while other threads prefetch frames.

        Args:
            frames: Images, which are iterated on a background thread. Arrays are treated as video
                frames: they share a scale until a frame contradicts it, and they are copied, so
                the caller can reuse a buffer. Files are treated as independent photos.
            threshold: Overrides the detector's threshold.

        Raises:
            TasselError: A frame failed. The results of all earlier frames are yielded first.
        """
        with closing(self.attempt_each(frames, threshold=threshold)) as results:
            for result in results:
                if isinstance(result, TasselError):
                    raise result
                _, detections = result
                yield detections

    def attempt_each(
        self, frames: Iterable[ImageSource], *, threshold: float | None = None
    ) -> Generator[tuple[ImagePyramid, Detections] | TasselError, None, None]:
        """Yield `(image, detections)` for each frame, or the `TasselError` of a frame that fails.

        Args:
            frames: Images, which are prefetched and share a scale as in `stream`.
            threshold: Overrides the detector's threshold.
        """
        validate_threshold(threshold)
        stream_scale = StreamScale()

        def try_load_image(source: ImageSource) -> _LoadResult:
            try:
                return self._load_image(source, stream_scale, copy=True)
            except TasselError as error:
                return error

        def schedule_load(source: ImageSource) -> _LoadResult | Future[_LoadResult]:
            if isinstance(source, str | os.PathLike) or callable(source):
                return executor.submit(try_load_image, source)
            # An array must be copied before `frames` advances and overwrites it.
            return try_load_image(source)

        depth = min(max(_MIN_PREFETCH_DEPTH, get_available_cpu_count()), _MAX_PREFETCH_DEPTH)
        with (
            ThreadPoolExecutor(depth, "tassel-load") as executor,
            closing(Prefetcher[_LoadResult](map(schedule_load, frames), depth)) as images,
        ):
            yield from self._detect_pipelined(images, threshold, stream_scale)

    def _detect_pipelined(
        self, images: Prefetcher[_LoadResult], threshold: float | None, stream_scale: StreamScale
    ) -> Iterator[tuple[ImagePyramid, Detections] | TasselError]:
        """Yield each image's result. If the next image is ready, begin it before finishing."""
        finish_next = None
        for image in images:
            if isinstance(image, TasselError):
                yield image
                continue
            result: tuple[ImagePyramid, Detections] | TasselError
            with self._lock:
                self._require_open()
                try:
                    finish = finish_next or self._begin_detection(image, threshold, stream_scale)
                    finish_next = None
                    # Blocking for the next image would delay a camera's result by one frame.
                    next_image = images.peek_item()
                    if isinstance(next_image, ImagePyramid):
                        with suppress(TasselError):  # the next iteration raises it again
                            finish_next = self._begin_detection(next_image, threshold, stream_scale)
                    result = image, finish()
                except TasselError as error:
                    result = error
            yield result

    def _begin_detection(
        self, image: ImagePyramid, threshold: float | None, stream_scale: StreamScale | None
    ) -> Callable[[], Detections]:
        if not image.is_video_frame:
            stream_scale = None
        finish_detection = self._predictor.begin_detection(
            resample_to_square_pixels(image), threshold or self.threshold, stream_scale
        )
        return lambda: resize_detections(finish_detection(), image.size_hw)

    def _load_image(
        self, source: ImageSource, stream_scale: StreamScale | None, *, copy: bool = False
    ) -> ImagePyramid:
        """Read `source`, and decode it at its most likely scale. This method is thread-safe."""
        if isinstance(source, str | os.PathLike):
            from tassel_edge.media.image_reader import open_image

            image = open_image(Path(source))
        elif isinstance(source, ImagePyramid):
            image = source
        elif callable(source):
            image = source()
        else:
            image = ImagePyramid.from_array(source, is_video_frame=True, copy=copy)
        if not image.is_video_frame:
            stream_scale = None
        image.read_level(self._predictor.choose_downsample_factor(image, stream_scale))
        return image

    def _require_open(self) -> None:
        if self._is_closed:
            raise TasselError("The detector is closed. Create a new Detector.")

    def close(self) -> None:
        """Release the backend, after any detection in progress has finished."""
        with self._lock:
            self._is_closed = True
            self._backend.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
