"""Loads a program's matrices at one precision, and looks up a decoder's token embeddings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from edgeinfer._core import Format, Matrix
from edgeinfer.backends.base import Device, DeviceWeights, Matrices
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.checkpoint import Checkpoint
from edgeinfer.checkpoint.packed import PackedModel
from edgeinfer.checkpoint.safetensors import TensorSpec
from edgeinfer.common.hardware import guard_allocation, release_freed_memory
from edgeinfer.common.progress import create_progress_bar
from edgeinfer.ir.program import Floats, Weight
from edgeinfer.models import Decoder
from edgeinfer.weights import cache
from edgeinfer.weights.quantizer import CALIBRATION_TOKEN_COUNTS, Quantizer, make_calibration_ids
from edgeinfer.weights.row_chunks import (
    QUANTIZED_FORMATS,
    Append,
    Workers,
    append_in_background,
    get_chunk_row_count,
    get_chunk_starts,
    get_float_format,
)

PRECISIONS = ("int8", "int4", "float")

_WORKING_BYTES = 64 << 20  # a step's activations and the first KV cache pages


class Loader(ABC):
    """Creates host matrices from a checkpoint, the load cache or a packed model. It keeps no reference to them."""

    _subject: str  # appears in errors and in the load cache key
    _is_encoder = False

    def __init__(self, formats: Mapping[Weight, Format], precision: str, cpu: CpuDevice) -> None:
        self.formats = formats
        self.precision = precision
        self._cpu = cpu
        self._quantized_weights = [weight for weight, format in formats.items() if format in QUANTIZED_FORMATS]
        self.nbytes = sum(Matrix.bytes(format, weight.n, weight.k) for weight, format in formats.items())

    def load(self, checkpoint: Checkpoint) -> Matrices:
        matrices = self.allocate()
        if checkpoint.packed:
            self._unpack(checkpoint.packed, matrices)
        elif self._quantized_weights:
            entry = cache.Entry(
                f"{checkpoint.get_fingerprint()} {self._subject}", self.precision, self._cpu.kernels.name
            )
            if not self._restore(entry, matrices):
                with entry.write(self.get_tensor_specs()) as append:
                    self.quantize(checkpoint, matrices, append)
        release_freed_memory()  # the row chunk buffers
        return matrices

    def allocate(self) -> Matrices:
        """Allocates all matrices, and fills those that are not quantized."""
        smallest = self.precision == ("int8" if self._is_encoder else "int4")
        hint = "use a smaller model" if smallest else 'use weights="int4" or a smaller model'
        matrices: dict[Weight, Matrix] = {}
        with guard_allocation(f"at {self.precision} {self._subject}", self.nbytes + _WORKING_BYTES, hint):
            for weights in self._get_allocation_groups():
                shapes = [(self.formats[weight], weight.n, weight.k) for weight in weights]
                matrices.update(zip(weights, self._cpu.kernels.allocate(shapes), strict=True))
        self._copy({weight: matrix for weight, matrix in matrices.items() if matrix.format not in QUANTIZED_FORMATS})
        return {weight: matrices[weight] for weight in self.formats}

    def get_tensor_specs(self) -> dict[str, TensorSpec]:
        """Returns the dtype and shape of each stored tensor of the quantized matrices."""
        return {
            f"{weight.name}:{part}": spec
            for weight in self._quantized_weights
            for part, spec in _get_part_specs(weight, self.formats[weight]).items()
        }

    def quantize(self, checkpoint: Checkpoint, matrices: Matrices, append: Append) -> None:
        """Quantizes the checkpoint into `matrices`, and passes each stored tensor's rows to `append` in order."""
        with (
            self._create_progress_bar("Quantizing") as bar,
            Workers(self._cpu.threads) as workers,
            append_in_background(append) as write,
        ):

            def sink(weight: Weight, part: str, rows: NDArray[Any]) -> None:
                write(f"{weight.name}:{part}", rows)
                if part == "scales":
                    bar.update(len(rows) * weight.k)

            self._calibrate(checkpoint, Quantizer(self._cpu, workers, matrices, sink))

    @abstractmethod
    def _calibrate(self, checkpoint: Checkpoint, quantizer: Quantizer) -> None:
        """Passes every matrix through the quantizer."""

    def _get_allocation_groups(self) -> list[list[Weight]]:
        """Returns groups of weights that share one allocation, which is freed with the group's last matrix."""
        return [list(self.formats)]

    def _restore(self, entry: cache.Entry, matrices: Matrices) -> bool:
        try:
            self._unpack(entry.open(), matrices)
        except cache.CACHE_MISS_ERRORS as miss:
            # Tracebacks would keep these weights in a reference cycle after their model is dropped.
            error: BaseException | None = miss
            while error is not None:
                error.__traceback__, error = None, error.__context__
            return False
        return True

    def _copy(self, matrices: Matrices) -> None:
        with self._create_progress_bar("Loading") as bar, Workers(self._cpu.threads) as workers:

            def copy(chunk: tuple[Weight, int]) -> int:
                weight, start = chunk
                rows = workers.read(weight, start)
                matrices[weight].set_rows(start, rows)
                return len(rows) * weight.k

            for count in workers.map_ordered(copy, ((w, start) for w in matrices for start in get_chunk_starts(w))):
                bar.update(count)

    def _unpack(self, packed: PackedModel, matrices: Matrices) -> None:
        parts = self.get_tensor_specs()
        for name, spec in parts.items():
            if name not in packed.tensors or (packed.tensors[name].dtype, packed.tensors[name].shape) != spec:
                raise packed.make_corruption_error(name)

        def unpack(weight: Weight) -> int:
            matrix = matrices[weight]
            name = weight.name
            rows = get_chunk_row_count(weight)
            center = packed.read(f"{name}:centre") if f"{name}:centre" in parts else None
            matrix.set_input_transform(packed.read(f"{name}:equaliser"), center)
            scales = packed.read(f"{name}:scales")
            groups = packed.read(f"{name}:groups") if f"{name}:groups" in parts else np.empty((weight.n, 0), np.uint8)
            for start, codes in zip(get_chunk_starts(weight), packed.read_chunks(f"{name}:codes", rows), strict=True):
                matrix.set_rows(start, codes.view(np.uint8), scales[start : start + rows], groups[start : start + rows])
            return weight.n * weight.k

        def check(name: str) -> int:
            for _ in packed.read_chunks(name, 1024):
                pass
            return 0

        # A model that is asked only about text never reads its image encoder.
        others = packed.encoder_names if self._is_encoder else packed.tensors.keys() - packed.encoder_names
        # One task per tensor, since its checksum is sequential. The largest start first, to balance the threads.
        with self._create_progress_bar("Loading") as bar, Workers(self._cpu.threads) as workers:
            checks = [workers.submit(check, name) for name in others - parts.keys()]
            for count in workers.map_ordered(unpack, sorted(self._quantized_weights, key=lambda w: -w.n * w.k)):
                bar.update(count)
            for future in checks:
                future.result()

    def _create_progress_bar(self, verb: str) -> tqdm[Any]:
        total = sum(weight.n * weight.k for weight in self.formats)
        return create_progress_bar(desc=verb, total=total, unit=" weights", unit_scale=True)


class Weights(Loader):
    """A decoder's matrices. After `upload_to_device`, only an int4 model's embedding table is retained on the host."""

    _subject = "the model"

    def __init__(self, decoder: Decoder, precision: str, cpu: CpuDevice) -> None:
        # At int4 the embedding table is quantized too (it is the vocabulary projection if tied), so that a packed model
        # is small and still matches its source's output. Otherwise its rows are read from the file.
        weights = [*decoder.program.weights, *([decoder.embedding_table] if precision == "int4" else [])]
        super().__init__(
            {weight: _select_format(weight, precision) for weight in dict.fromkeys(weights)}, precision, cpu
        )
        self._decoder = decoder
        self._embedding_table: Matrix | None = None
        self.device_weights: DeviceWeights = {}

    def embed(self, ids: Sequence[int] | NDArray[np.int64]) -> Floats:
        if self._embedding_table is not None:
            return self._scale_embeddings(self._cpu.kernels.dequantize(self._embedding_table, ids))
        return self._read_embeddings(ids)

    def upload_to_device(self, checkpoint: Checkpoint, device: Device) -> DeviceWeights:
        table = self._decoder.embedding_table
        if checkpoint.packed and self.precision != "int4" and table.tensor is None:
            raise checkpoint.packed.make_corruption_error(table.name)
        checkpoint.record_checksums()  # the embedding table and the image encoder are read after this load

        def load() -> Matrices:
            matrices = self.load(checkpoint)
            self._embedding_table = matrices[table] if self.precision == "int4" else None
            return matrices

        self.device_weights = device.upload_weights(self._decoder.program.weights, self.precision, load)
        if self._embedding_table is None and table.tensor is None:  # the device did not call `load`
            load()
        return self.device_weights

    def get_host_matrices(self, checkpoint: Checkpoint) -> Matrices:
        """Returns the host matrices in use, or an equal copy if the device stores weights in its own format."""
        matrices = dict(get_host_matrices(self.device_weights) or self.load(checkpoint))
        if self._embedding_table is not None:
            matrices[self._decoder.embedding_table] = self._embedding_table
        return matrices

    def _calibrate(self, checkpoint: Checkpoint, quantizer: Quantizer) -> None:
        decoder = self._decoder
        ids = make_calibration_ids(
            checkpoint.tokenizer, decoder.embedding_table.n, CALIBRATION_TOKEN_COUNTS[self.precision]
        )
        rows = self._read_embeddings(ids)
        quantizer.calibrate(decoder.program, decoder.build_prompt_inputs(rows))
        for weight in self.formats.keys() - decoder.program.weights:
            quantizer.quantize([weight])

    def _get_allocation_groups(self) -> list[list[Weight]]:
        table = self._decoder.embedding_table
        if self.precision != "int4":
            return super()._get_allocation_groups()
        return [[weight for weight in self.formats if weight != table], [table]]

    def _read_embeddings(self, ids: Sequence[int] | NDArray[np.int64]) -> Floats:
        assert self._decoder.embedding_table.tensor is not None
        return self._scale_embeddings(self._decoder.embedding_table.tensor.take(ids).astype(np.float32))

    def _scale_embeddings(self, rows: Floats) -> Floats:
        return rows if self._decoder.embedding_scale == 1 else rows * self._decoder.embedding_scale


def get_host_matrices(device_weights: DeviceWeights) -> Matrices | None:
    return device_weights if all(isinstance(matrix, Matrix) for matrix in device_weights.values()) else None


def _select_format(weight: Weight, precision: str) -> Format:
    if precision == "float":
        return get_float_format(weight)
    if weight.role == "vocabulary":
        return Format.int8_planes
    return Format.int4 if precision == "int4" and weight.role == "plain" else Format.int8


def _get_part_specs(weight: Weight, format: Format) -> dict[str, TensorSpec]:
    blocks = -(-weight.k // 64)
    float32 = np.dtype(np.float32)
    uint8 = np.dtype(np.uint8)
    parts: dict[str, TensorSpec] = {"equaliser": (float32, (weight.k,)), "scales": (float32, (weight.n,))}
    if weight.role == "vocabulary":
        parts["centre"] = float32, (weight.k,)
    if format == Format.int4:
        return parts | {"groups": (uint8, (weight.n, blocks)), "codes": (uint8, (weight.n, 32 * blocks))}
    return parts | {"codes": (np.dtype(np.int8), (weight.n, 64 * blocks))}
