"""An ONNX model whose large tensors are handles."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from tensorcse.ir.constants import Data

_PAYLOAD_KEY = "tensorcse_payload"


@dataclass
class OnnxModel:
    """A protobuf in which any tensor may point into `payloads` in place of holding raw data.

    Attributes:
        external: Whether the model keeps its weights in a data file beside it.
        data_files: The external data that it was read from, which no write may replace.
    """

    proto: ModelProto
    payloads: list[Data] = field(default_factory=list)
    external: bool = False
    data_files: list[Path] = field(default_factory=list)

    def copy(self) -> OnnxModel:
        """A model to change freely. The weights behind the handles are shared."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto, payloads=list(self.payloads))

    def attach(self, tensor: TensorProto, data: Data) -> None:
        """Make `data` the raw data of `tensor`, a message within `proto`."""
        del tensor.external_data[:]
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key=_PAYLOAD_KEY, value=str(len(self.payloads)))
        self.payloads.append(data)

    def payload(self, tensor: TensorProto) -> Data | None:
        """The raw data of `tensor`, or None if it holds its own."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        entry = tensor.external_data[0]
        return self.payloads[int(entry.value)] if entry.key == _PAYLOAD_KEY else None

    def detach(self, tensor: TensorProto) -> None:
        """Leave `tensor` without data."""
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")

    def embed(self, tensor: TensorProto, data: Data) -> None:
        """Make `tensor` hold `data` itself."""
        self.detach(tensor)
        tensor.raw_data = b"".join(data.blocks())
