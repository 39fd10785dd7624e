"""All that opdrift needs from the private parts of ExecuTorch's Arm backend."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import fx
from tosa.Op import Op

from opdrift.backends.arm.layouts import Waypoint
from opdrift.backends.arm.reference_model import main_block
from opdrift.hooks import hooked
from opdrift.recording import provenance
from opdrift.recording.data import Interior
from opdrift.recording.recorder import Sighting

PREPROCESS = "executorch.backends.arm.tosa.backend:TOSABackend._preprocess"
PIPELINE = "executorch.backends.arm._passes:ArmPassManager.transform_to_backend_pipeline"
FIRST_MOVE = "executorch.backends.arm._passes:PropagateViewCopyPermuteDownPass.call"

_OPERATOR_NAMES = {number: name for name, number in vars(Op).items() if name.isupper()}


@dataclass
class _Build:
    """The partition's top graph. The bodies of control flow pass through the same hooks after it."""

    waypoint: Waypoint | None = None
    final: fx.Graph | None = None


@contextmanager
def watch(sighting: Sighting) -> Iterator[None]:
    build = _Build()

    def first_move(original: Any, move: Any, module: fx.GraphModule) -> Any:
        if build.waypoint is None and build.final is None:
            build.waypoint = Waypoint(module.graph)
        return original(move, module)

    def pipeline(original: Any, *args: Any, **kwargs: Any) -> Any:
        module = original(*args, **kwargs)
        build.final = build.final or module.graph
        return module

    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        build.waypoint = build.final = None
        result = original(*args, **kwargs)
        sighting(result.processed_bytes, lambda: _interior(build, result.processed_bytes))
        return result

    with hooked(FIRST_MOVE, first_move), hooked(PIPELINE, pipeline), hooked(PREPROCESS, preprocess):
        yield


def _interior(build: _Build, flatbuffer: bytes) -> Interior:
    assert build.final is not None
    block = main_block(flatbuffer)
    origins = {node.name: origin for node, origin in provenance.origins(build.final).items()}
    became: dict[str, tuple[str, ...]] = defaultdict(tuple)
    computed = set()
    for operator in map(block.Operators, range(block.OperatorsLength())):
        name = _OPERATOR_NAMES[operator.Op()]
        if not name.startswith("CONST") and operator.OutputsLength():
            computed.add(tensor := operator.Outputs(0).decode())
            for origin in origins.get(tensor, ()):
                became[origin] += (name,)
    taps = (build.waypoint or Waypoint(build.final)).taps(build.final)
    return Interior(tuple(tap for tap in taps if tap.tensor in computed), dict(became))
