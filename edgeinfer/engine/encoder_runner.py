"""Runs a model's image encoder, which is loaded for the first image, and caches the features of recent images."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from edgeinfer.backends import Device, Executor
from edgeinfer.backends.base import Batch, DeviceWeights, Matrices, require_support, select_kv_cache_dtype
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.checkpoint import Checkpoint
from edgeinfer.common.concurrency import FairRLock, cached_property
from edgeinfer.common.errors import Error, NumericError
from edgeinfer.common.hardware import guard_allocation
from edgeinfer.common.interrupts import allow_signals
from edgeinfer.common.progress import IMAGE_ENCODING, report_progress
from edgeinfer.engine.lifetime import Lifetime
from edgeinfer.engine.memory_budget import MemoryAccount
from edgeinfer.engine.runtime import Runtime
from edgeinfer.inputs.prepared import VisionTiming
from edgeinfer.ir.program import Floats, Program
from edgeinfer.media.images import RawImage
from edgeinfer.models import registry
from edgeinfer.models.vision.base import Encoder, Features, ImageLayout, VisionModel
from edgeinfer.models.vision.pixels import TileSpec, tiles
from edgeinfer.weights.encoder import EncoderWeights

ENCODER_CACHE_BYTES = 128 << 20
# Creating executors adds a tenth to a tile's time, so they are kept, unless a large tile has made them large.
_MAX_KEPT_TOKENS = 1280


class LoadedEncoder(NamedTuple):
    weights: EncoderWeights
    device_weights: DeviceWeights


class EncoderCacheKey(NamedTuple):
    image_digest: bytes
    tiles: tuple[TileSpec, ...]
    cache_salt: str | None


class EncoderRunner:
    """Reads no tensor until it is given an image. Threads may share it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        runtime: Runtime,
        device: Device,
        precision: str,
        memory: MemoryAccount,
        lifetime: Lifetime,
    ) -> None:
        self._checkpoint = checkpoint
        self._runtime = runtime
        self._device = device
        self._precision = precision
        self._memory = memory
        self._lifetime = lifetime
        self._lock = FairRLock()  # one image at a time, since each keeps every thread busy
        self._cache = EncoderCache()
        self._loaded: LoadedEncoder | None = None
        self._program_runner: ProgramRunner | None = None
        # The config is read now, because the directory may hold another model by the first image. But a damaged
        # vision config must not prevent text generation, so its error is raised later.
        self._vision_model: VisionModel | None = None
        self._config_error: Error | None = None
        try:
            self._vision_model = registry.read_vision_model(checkpoint)
        except Error as error:
            self._config_error = copy(error)  # without its traceback, which would keep the model in a cycle

    def get_vision_model(self) -> VisionModel | None:
        """Returns None if the model takes no images."""
        if self._config_error:
            raise copy(self._config_error)
        return self._vision_model

    @cached_property
    def encoder(self) -> Encoder:
        encoder = registry.build_encoder(self._checkpoint, self._require_vision_model())
        for program in encoder.programs:
            require_support(self._device, program)
        return encoder

    def create_weights(self, cpu: CpuDevice) -> EncoderWeights:
        """Returns the encoder's weight loader, which quantizes on the threads of `cpu`."""
        return EncoderWeights(self._require_vision_model(), self.encoder, self._precision, cpu)

    def load(self) -> LoadedEncoder:
        """Loads the weights on the first call. Only the upload holds the runtime's lock, so other requests continue."""
        with self._lock, allow_signals():
            self._lifetime.require_open()
            if self._loaded is None:
                self._loaded = self._load_weights()
            return self._loaded

    def encode_image(
        self,
        image: RawImage,
        layout: ImageLayout,
        key: EncoderCacheKey | None,
        run_device_call: Callable[[Callable[[], Features]], Features],
    ) -> tuple[Features, VisionTiming | None]:
        """Returns the features of all tiles, and the timing unless they were cached. Without a `key` nothing is cached.

        Each tile is passed to `run_device_call`, which schedules it between decoder steps.
        """
        if features := self._cache.get(key):
            return features, None
        with self._lock, allow_signals():
            if features := self._cache.get(key):  # another thread was encoding it
                return features, None
            run_program = self._program_runner or ProgramRunner(
                self._device, self.load().device_weights, self._precision
            )
            self._program_runner = None  # an interrupted image may leave its tile running on another thread
            run_program.device_name = ""
            start = time.perf_counter()
            tile_count = sum(spec.split.area for spec in layout.tile_specs)
            tile_features: list[Features] = []
            report_progress(IMAGE_ENCODING, 0, tile_count)
            for tile in tiles(image, layout.tile_specs, self._require_vision_model().resample):
                tile_features.append(run_device_call(partial(self.encoder.encode, tile, run_program)))
                report_progress(IMAGE_ENCODING, len(tile_features), tile_count)
                self._lifetime.require_open()
            features = _concatenate_features(tile_features)
            self._cache.put(key, features)
            if run_program.max_token_count <= _MAX_KEPT_TOKENS:
                self._program_runner = run_program
            return features, (time.perf_counter() - start, run_program.device_name)

    def close(self) -> None:
        """Frees the weights and the cached features. An image that is being encoded stops after its current tile."""
        with self._lock:
            self._loaded = self._program_runner = None
            self._cache = EncoderCache()
            vars(self).pop("encoder", None)

    def _require_vision_model(self) -> VisionModel:
        vision_model = self.get_vision_model()
        assert vision_model is not None
        return vision_model

    def _load_weights(self) -> LoadedEncoder:
        # Calibration runs programs, and the runtime's threads may be in a step, so it gets threads of its own.
        with closing(CpuDevice(self._runtime.cpu.threads)) as cpu, ExitStack() as upload:
            weights = self.create_weights(cpu)

            def load_then_lock() -> Matrices:
                matrices = weights.load(self._checkpoint)
                upload.enter_context(self._runtime.lock)
                return matrices

            with self._memory.charge(weights.nbytes, "the image encoder", "unload another model"):
                device_weights = self._device.upload_weights(self.encoder.weights, weights.precision, load_then_lock)
        return LoadedEncoder(weights, device_weights)


class ProgramRunner:
    """Runs programs that have no KV cache. It keeps an executor for each, and with it that executor's memory."""

    def __init__(self, device: Device, device_weights: DeviceWeights, precision: str) -> None:
        self._device = device
        self._device_weights = device_weights
        self._precision = precision
        self._executors: dict[int, Executor] = {}  # by the program's id
        self._max_token_counts: dict[int, int] = {}
        self.device_name = ""  # where the first program ran, which is the largest

    @property
    def max_token_count(self) -> int:
        return max(self._max_token_counts.values())

    def __call__(
        self, program: Program, inputs: Mapping[str, Floats], output_count: int | None = None
    ) -> Mapping[str, Floats]:
        token_count = len(next(iter(inputs.values())))
        executor = self._get_executor(program, token_count)
        positions = np.arange(token_count, dtype=np.int32)
        output = executor.run(Batch(inputs, np.zeros_like(positions), positions, [], output_count or token_count))
        self.device_name = self.device_name or executor.device
        if not output.is_finite:
            raise NumericError(
                f"the image encoder on {executor.device} ({self._precision}) computed NaN or infinity",
                hint="run `edgeinfer verify --image`, which names the layer",
            )
        return output.outputs

    def _get_executor(self, program: Program, token_count: int) -> Executor:
        key = id(program)
        if key not in self._executors or self._max_token_counts[key] < token_count:
            self._executors.pop(key, None)
            self._max_token_counts[key] = token_count
            # A generous bound: a few of the widest activations are live at a time.
            width = 3 * max(op.width for op in program.ops) + sum(op.width for op in program.outputs.values())
            with guard_allocation(f"encoding {token_count} patches", 4 * token_count * width, "lower max_pixels"):
                kv_cache_dtype = select_kv_cache_dtype(self._precision)
                self._executors[key] = self._device.create_executor(
                    program, self._device_weights, token_count, kv_cache_dtype
                )
        return self._executors[key]


class EncoderCache:
    """An LRU cache of image features, of up to `ENCODER_CACHE_BYTES`. The latest entry stays whatever its size."""

    _lock = FairRLock()

    def __init__(self) -> None:
        self._entries: OrderedDict[EncoderCacheKey, Features] = OrderedDict()

    def get(self, key: EncoderCacheKey | None) -> Features | None:
        with self._lock:
            if key is None or key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key]

    def put(self, key: EncoderCacheKey | None, features: Features) -> None:
        if key is None:
            return
        with self._lock:
            self._entries[key] = features
            byte_count = sum(entry.nbytes for entry in self._entries.values())
            while byte_count > ENCODER_CACHE_BYTES and len(self._entries) > 1:
                _, evicted = self._entries.popitem(last=False)
                byte_count -= evicted.nbytes


def _concatenate_features(tile_features: list[Features]) -> Features:
    extras = [features.extras for features in tile_features if features.extras is not None]
    rows = np.concatenate([features.rows for features in tile_features])
    return Features(rows, np.concatenate(extras) if extras else None)
