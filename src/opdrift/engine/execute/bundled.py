"""Bundled programs (.bpte): a .pte with test inputs, which is how real inputs reach Arm's runner."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.tensor import get_scalar_type

from opdrift.core.board import Port
from opdrift.engine.execute import encoding
from opdrift.engine.graph.ir import TensorSpec
from opdrift.engine.record.pte import with_first

Case = tuple[Sequence[Any], Sequence[torch.Tensor]]
"""Inputs, and the outputs that are expected of them."""


def opened(content: bytes) -> tuple[bytes, dict[str, list[list[Any]]]]:
    """The .pte, and each method's inputs as the program takes them."""
    from executorch.devtools.bundled_program import serialize

    found = serialize.deserialize_from_flatbuffer_to_bundled_program(content)
    inputs = {
        suite.method_name: [[_value(each.val) for each in case.inputs] for case in suite.test_cases]
        for suite in found.method_test_suites
    }
    return bytes(found.program), inputs


def as_sample(inputs: Sequence[Any], ports: Sequence[Port]) -> tuple[Any, ...]:
    """Its tensors, as the float model takes them. Export has fixed any plain number."""
    pairs = zip(inputs, map(encoding.grid_of, ports), strict=True)
    return tuple(grid.dequantize(value) if grid else value for value, grid in pairs if isinstance(value, torch.Tensor))


def made(pte: Path, methods: Mapping[str, Sequence[Case]]) -> bytes:
    # Importing the developer tools takes seconds.
    from executorch.devtools.bundled_program import config, core, serialize

    suites = [
        config.MethodTestSuite(name, [config.MethodTestCase(*(list(map(_own, side)) for side in c)) for c in cases])
        for name, cases in methods.items()
    ]
    with tempfile.NamedTemporaryFile() as file:  # Arm's runner runs the first method
        Path(file.name).write_bytes(with_first(pte.read_bytes(), *methods) if len(methods) == 1 else pte.read_bytes())
        return bytes(
            serialize.serialize_from_bundled_program_to_flatbuffer(core.BundledProgram(None, suites, file.name))
        )


def _own(value: Any) -> Any:
    """ExecuTorch stores a tensor's whole storage, so a view would bring its neighbours along."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _value(stored: Any) -> Any:
    if not hasattr(stored, "sizes"):
        return next(iter(vars(stored).values()))
    order = tuple(axis if isinstance(axis, int) else sum(axis) for axis in stored.dim_order)
    return TensorSpec(tuple(stored.sizes), get_scalar_type(stored.scalar_type), order).decode(bytes(stored.data))
