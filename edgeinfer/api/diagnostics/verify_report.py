"""The result of `verify`, and its text form."""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fault:
    layer: str
    op: str
    reason: str


@dataclass(frozen=True)
class Layer:
    name: str
    drift: float  # the accumulated relative error of its output
    worst_op: str  # the op with the largest ratio of error to limit
    error: float
    limit: float


@dataclass(frozen=True)
class Agreement:
    """A comparison of the executor's logits with the reference's, over `rows` tokens."""

    stage: str
    rows: int
    same_top_token: int
    mean_kl: float


@dataclass
class Verification:
    """`faults` are in program order. `remarks` describe defects of the embeddings, and do not affect `ok`."""

    device: str
    kernels: str
    weights: str
    reference: str  # the reference's weights: "checkpoint", or "dequantised" for a packed model
    rows: int  # the prompt's token count
    ok: bool = False
    faults: list[Fault] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    logits: list[Agreement] = field(default_factory=list)
    image_drift: float | None = None  # the relative error of the image features, if the encoder was checked

    def __str__(self) -> str:
        return "\n".join(self._format_lines())

    def _format_lines(self) -> Iterator[str]:
        yield f"{self.rows} tokens on {self.device} ({self.kernels}) at {self.weights}, against the float reference"
        if self.reference == "dequantised":
            yield "A packed model has no float weights, so the reference uses its dequantized weights."
            yield "That checks the kernels; to check the quantization too, verify the original checkpoint."
        name_width = max(len(layer.name) for layer in self.layers)
        yield f"\n{'layer':{name_width}}    drift    error    limit  of its worst op"
        for layer in self.layers:
            op = layer.worst_op.replace(f"{layer.name}.", "")
            yield f"{layer.name:{name_width}} {layer.drift:8.2g} {layer.error:8.1e} {layer.limit:8.1e}  {op}"
        yield ""
        if self.image_drift is not None:
            yield f"vision: the image features drift by {self.image_drift:.2g}"
        for agreement in self.logits:
            yield (
                f"{agreement.stage}: the top token agrees at {agreement.same_top_token} of {agreement.rows} "
                f"positions, and the mean KL divergence is {agreement.mean_kl:.2g}"
            )
        yield from (f"Warning: {remark}" for remark in self.remarks)
        if self.ok:
            yield "OK: the executor agrees with the reference."
        else:
            yield f"FAILED first at {self.faults[0].op}: {self.faults[0].reason}"
