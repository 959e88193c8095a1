"""Load the three ONNX networks, and define the quantisation of their 8-bit outputs."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from morphoslide.core.errors import InputError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# A network gives one vector for each pack of OUTPUT_STRIDE x OUTPUT_STRIDE pixels.
OUTPUT_STRIDE = 4
# A logit is (output - LOGIT_ZERO_POINT) * LOGIT_SCALE.
LOGIT_SCALE = 1 / 16
LOGIT_ZERO_POINT = 128
MAX_WEIGHTS_MEGABYTES = 100


@dataclass(frozen=True)
class Weights:
    """A network or a reference library, as the bytes of its file, which a model file can embed."""

    content: bytes = field(default=b"", repr=False)
    name: str = field(default="", compare=False)  # for messages

    @classmethod
    def from_path(cls, path: Path) -> Weights:
        try:
            if (megabytes := path.stat().st_size / 1e6) > MAX_WEIGHTS_MEGABYTES:
                raise InputError(
                    f"{path} has {megabytes:.0f} MB, and the limit for a network or reference library is "
                    f"{MAX_WEIGHTS_MEGABYTES} MB. Check that it is the right file."
                )
            return cls(path.read_bytes(), str(path))
        except FileNotFoundError:
            raise InputError(f"{path} does not exist.") from None
        except (IsADirectoryError, PermissionError) as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest() if self.content else ""


def open_network(weights: Weights, graph_names: tuple[str, ...], advice: str) -> InferenceSession:
    """Create a single-threaded session for `weights`, whose graph name must be one of `graph_names`.

    `advice` is appended to the InputError for any other file.
    """
    # Imported lazily: the Snakefile and the steps that only read a cache need this module.
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        network = onnxruntime.InferenceSession(weights.content, options, ["CPUExecutionProvider"])
    except (
        errors.Fail,
        errors.InvalidArgument,
        errors.InvalidGraph,
        errors.InvalidProtobuf,
        errors.NotImplemented,
        errors.RuntimeException,
    ):
        raise InputError(f"{weights.name} is damaged or is not an ONNX network. {advice}") from None
    if network.get_modelmeta().graph_name not in graph_names:
        raise InputError(f"{weights.name} is another kind of ONNX network than {graph_names[0]}. {advice}")
    return network
