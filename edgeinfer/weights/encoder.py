"""An image encoder's matrices. They stay int8 in an int4 model, since image embeddings affect every output token."""

from collections.abc import Mapping

from edgeinfer._core import Format
from edgeinfer.backends.cpu import CpuDevice
from edgeinfer.checkpoint import Checkpoint
from edgeinfer.ir.program import Floats, Program, Weight
from edgeinfer.models.views import PatchKernel
from edgeinfer.models.vision.base import Encoder, VisionModel
from edgeinfer.weights import calibration_image
from edgeinfer.weights.loader import Loader
from edgeinfer.weights.quantizer import Quantizer
from edgeinfer.weights.row_chunks import get_float_format


class EncoderWeights(Loader):
    _subject = "the image encoder"
    _is_encoder = True

    def __init__(self, vision_model: VisionModel, encoder: Encoder, precision: str, cpu: CpuDevice) -> None:
        precision = "float" if precision == "float" else "int8"
        super().__init__({weight: _select_format(weight, precision) for weight in encoder.weights}, precision, cpu)
        self._vision_model = vision_model
        self._encoder = encoder

    def _calibrate(self, checkpoint: Checkpoint, quantizer: Quantizer) -> None:
        def run(
            program: Program, inputs: Mapping[str, Floats], output_count: int | None = None
        ) -> Mapping[str, Floats]:
            outputs = quantizer.calibrate(program, inputs, finish=True)
            return {name: values[-(output_count or 0) :] for name, values in outputs.items()}

        self._encoder.encode(
            self._vision_model.make_single_tile(calibration_image.make_calibration_image(), calibration_image.SIDE**2),
            run,
        )


def _select_format(weight: Weight, precision: str) -> Format:
    # The patch embedding stays float: a dark patch's variation is small relative to its mean. At int8, SmolVLM's error
    # on a dark photo grew by two thirds.
    exact = precision == "float" or isinstance(weight.tensor, PatchKernel)
    return get_float_format(weight) if exact else Format.int8
