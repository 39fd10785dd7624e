"""Exported programs as .pt2 files, and the limits on their size."""

import io
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from opdrift import bundle
from opdrift.core import limits
from opdrift.core.errors import BadInput, one_line
from opdrift.engine.record.labelling import with_plain_weights
from opdrift.engine.record.provenance import without_tags

_TAGS = "opdrift_weights_tags.json"
UNSAVABLE = (RuntimeError, ValueError, TypeError, NotImplementedError)
"""What `save` raises for a program that torch cannot save."""


def from_archive(path: Path, needs_example: bool = True) -> ExportedProgram:
    try:
        with path.open("rb") as stream:
            program = torch.export.load(stream, extra_files=(extra := {_TAGS: "{}"}))
    except Exception as error:
        raise BadInput(
            f"{path}: torch.export.load cannot open it ({one_line(error)}). "
            "Save it again with torch.export.save, or give a .py file that also registers any custom operators."
        ) from None
    by_name = json.loads(extra[_TAGS])
    for node in program.graph.find_nodes(op="placeholder"):
        if tags := by_name.get(node.name):
            node.meta["custom"] = {**node.meta.get("custom", {}), **tags}
    if needs_example and program.example_inputs is None:
        raise BadInput(f"{path}: holds no example inputs. Save the result of torch.export.export as it is.")
    return with_plain_weights(program)


class _Writer(io.BufferedWriter):
    """Keeps an error, such as a full disk, for later. Raised inside torch's writer, it would end the process."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        if self.error is None:
            try:
                super().write(content)
                super().flush()
            except OSError as error:
                self.error = error
        return memoryview(content).nbytes

    def seek(self, offset: int, whence: int = 0) -> int:
        return offset if self.error else super().seek(offset, whence)

    def flush(self) -> None:
        """Each write has done so."""


def save(program: ExportedProgram, file: Path) -> None:
    """Write a .pt2 that loads without the model's own classes. A failure leaves no file."""
    signature, example = program.module_call_graph[0].signature, program.example_inputs
    assert signature is not None
    own = dict(vars(signature))
    try:
        if not _is_plain(signature.in_spec):
            program._example_inputs = (tuple(pytree.tree_leaves(example)), {})
            signature.in_spec, signature.forward_arg_names = pytree.tree_structure(program.example_inputs), None
        if not _is_plain(signature.out_spec):
            signature.out_spec = pytree.tree_structure((0,) * signature.out_spec.num_leaves)
        with _Writer(io.FileIO(file, "w")) as stream:
            torch.export.save(program, stream, extra_files={_TAGS: json.dumps(_weights_tags(program))})
        if stream.error:
            raise stream.error
    except BaseException:
        file.unlink(missing_ok=True)
        raise
    finally:
        vars(signature).update(own)
        program._example_inputs = example


def _weights_tags(program: ExportedProgram) -> dict[str, dict[str, str]]:
    """torch saves none for an input or a weight. ExecuTorch's say which .ptd file a weight goes into."""
    tags = {
        node.name: without_tags(node.meta.get("custom") or {}) for node in program.graph.find_nodes(op="placeholder")
    }
    return {name: {k: v for k, v in own.items() if isinstance(v, str)} for name, own in tags.items() if own}


def _is_plain(spec: Any) -> bool:
    return spec.type in (None, tuple, list, dict) and all(map(_is_plain, spec.children()))


def require_within_limits(name: object, program: ExportedProgram, samples: int = 1) -> None:
    """Dynamic axes count at the example's size: their bounds are often far beyond any sample."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    operators = sum(node.op == "call_function" and isinstance(node.target, torch._ops.OperatorBase) for node in nodes)
    if operators > limits.MAX_OPERATORS:
        raise BadInput(
            f"{name}: has {operators:,} operators; the limit is {limits.MAX_OPERATORS:,}. Check it a part at a time."
        )
    for node in nodes:
        if (size := max(_sizes(node), default=0)) > limits.MAX_TENSOR_BYTES:
            raise BadInput(
                f"{name}: the tensor {node.name} holds {size:,} bytes; the limit is "
                f"{limits.MAX_TENSOR_BYTES >> 30} GiB. Use smaller inputs, or check a part of the model."
            )
    # Tied weights are saved once.
    stored = [value for value in (*program.state_dict.values(), *program.constants.values()) if torch.is_tensor(value)]
    weights = sum({value.data_ptr() or id(value): _bytes(value) for value in stored}.values())
    signature = program.graph_signature
    inputs, outputs = (
        sum(sum(_sizes(node)) for node in program.graph.nodes if node.name in names)
        for names in (set(signature.user_inputs), set(signature.user_outputs))
    )
    sample = inputs + 2 * outputs  # PyTorch's and the target's
    for what, size, limit, way_out in (
        ("its weights", weights, bundle.MAX_FILE_BYTES, "Check it a part at a time."),
        ("one sample's inputs and outputs", sample, bundle.MAX_FILE_BYTES, "Use smaller inputs."),
        (f"its weights and {samples:,} samples", weights + samples * sample, bundle.MAX_BUNDLE_BYTES, "Give fewer."),
    ):
        if size > limit:
            raise BadInput(f"{name}: {what} take {size:,} bytes of a bundle; the limit is {limit >> 30} GiB. {way_out}")


def _sizes(node: torch.fx.Node) -> list[int]:
    return [_bytes(value) for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def _bytes(tensor: Any) -> int:
    sizes = ((size.node.hint or 1) if isinstance(size, torch.SymInt) else size for size in tensor.shape)
    return int(math.prod(sizes) * tensor.element_size())
