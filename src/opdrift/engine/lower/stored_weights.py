"""The file of quantized weights that a recipe can name, and how they take the place of a program's own."""

import copy
import hashlib
import operator
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument

from opdrift.core.errors import BadInput, one_line
from opdrift.core.job import weights_file
from opdrift.core.words import counted
from opdrift.engine.graph import weighted
from opdrift.engine.graph.ir import Graph
from opdrift.engine.record import labelling, provenance, recorder, snapshot

_ATEN: Any = torch.ops.aten
_LEFT = "left"
_SAME_WEIGHT = 2e-3
"""A quantizer may round a few weights the other way on another machine. Training moves them by far more."""


@dataclass(frozen=True)
class Quantized:
    """One layer's weight."""

    integers: Tensor
    """In 4 bits, the first half of a row lies in the high bits of its bytes, and the second half in the low ones."""
    scales: Tensor
    """A row for each row of the weight."""
    sketch: Tensor
    """Of the weight that it replaces."""
    factors: Tensor | None = None
    """The channels of the layer's input are divided by these, where they are made."""

    @staticmethod
    def packed(steps: Tensor, bits: int) -> Tensor:
        if bits == 8:
            return steps.to(torch.int8)
        high, low = (steps + 8).to(torch.uint8).chunk(2, 1)
        return high * 16 + low

    @property
    def bits(self) -> int:
        return 4 if self.integers.dtype == torch.uint8 else 8

    @property
    def steps(self) -> Tensor:
        own = self.integers
        return own if self.bits == 8 else torch.cat([own // 16, own % 16], 1).to(torch.int8) - 8


def sketch(weight: Tensor) -> Tensor:
    """A few numbers that change with any part of the weight."""
    along = [torch.arange(size, dtype=torch.float64).square().cos().float() for size in weight.shape]
    return torch.cat([along[0] @ weight.float(), (weight.float() @ along[1])[:1024]])


def save(layers: Mapping[str, Quantized], left: Collection[str], folder: Path) -> Path:
    """`left` are the model's other layers."""
    parts = {f"{name}/{part}": each for name, own in layers.items() for part, each in vars(own).items()}
    parts |= {f"{name}/{_LEFT}": torch.zeros(0) for name in left}
    content = safetensors.torch.save({name: each.contiguous() for name, each in parts.items() if each is not None})
    (file := folder / weights_file(hashlib.sha256(content).hexdigest())).write_bytes(content)
    return file


def load(file: str) -> dict[str, Quantized | None]:
    """None for a layer that stays as it is."""
    try:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load_file(file).items():
            parts.setdefault(key.rpartition("/")[0], {})[key.rpartition("/")[2]] = tensor
        return {name: None if _LEFT in own else Quantized(**own) for name, own in parts.items()}
    except (OSError, SafetensorError, TypeError) as error:
        raise BadInput(
            f"{file}: cannot be read as a recipe's weights ({one_line(error)}). Copy it from the fix's bundle again."
        ) from None


def in_words(file: str) -> str:
    """Such as `with 200 layers in 4 bits and 12 in 8`."""
    bits = Counter(each.bits for each in load(file).values() if each)
    return f"with {counted(bits[4], 'layer')} in 4 bits and {bits[8]} in 8"


def applied(program: ExportedProgram, file: str) -> ExportedProgram:
    """A copy of the program with the file's weights. Raises `BadInput` if they were made for another model."""
    program, named = labelling.with_plain_weights(program), load(file)
    graph, stored = snapshot.of_program(program), {name: own for name, own in named.items() if own}
    known = weighted.layers(graph)
    folds = {fold.readers[0]: fold for fold in weighted.folds(graph, known)}
    misfits = {name: "is new" for name in known if name not in named}
    misfits |= {name: _misfit(own, known.get(name), graph, name in folds) for name, own in stored.items()}
    for name, why in (pair for pair in misfits.items() if pair[1]):
        raise BadInput(f"{file}: is for another model: {name} {why}. Search anew, with --fix and no --recipe.")
    editor = _Editor(program)
    for name, own in stored.items():
        for constant in folds[name].constants if own.factors is not None else ():
            editor.replace_constant(constant, graph.constants[constant] / own.factors)
    for name in filter(stored.__contains__, known):
        editor.replace_layer(known[name], stored[name])
    recorder.announce(edited := editor.finished())
    return edited


def _misfit(own: Quantized, layer: weighted.Layer | None, graph: Graph, folds: bool) -> str:
    if layer is None or layer.shape != (len(own.integers), own.integers.shape[1] * 8 // own.bits):
        return "is missing or has another shape"
    if own.factors is not None and not folds:
        return "gets its input in another way"
    off = (sketch(weighted.weight_of(layer, graph)) - own.sketch).norm()
    return "" if off <= _SAME_WEIGHT * own.sketch.norm() else "has other weights, or was quantized in another way"


class _Editor:
    """Edits a copy of the graph. To export a language model again would take as long as the first time."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._module = program, copy.deepcopy(program.graph_module)
        self._graph: fx.Graph = self._module.graph
        self._nodes = {node.name: node for node in self._graph.nodes}
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._added: dict[str, Tensor] = {}
        self._mode: Any = torch._guards.detect_fake_mode([node.meta.get("val") for node in self._graph.nodes])
        self._serving: fx.Node

    def replace_constant(self, name: str, value: Tensor) -> None:
        self._nodes[name].replace_all_uses_with(self._constant(value))

    def replace_layer(self, layer: weighted.Layer, own: Quantized) -> None:
        if layer.embeds:
            stored = [self._constant(own.integers), self._constant(own.scales)]
        else:
            parts = own.steps, own.scales.float(), torch.zeros_like(own.scales, dtype=torch.int8)
            stored = list(map(self._constant, parts))
        for use in layer.uses:
            self._serving = node = self._nodes[use.result.name]
            with self._graph.inserting_before(node):
                if layer.embeds:  # the node itself stays, as the last piece, since a signature may name it
                    rows = self._rows(self._nodes[use.input], stored[0], stored[1], own.bits)
                    node.target, node.args, node.kwargs = _ATEN.flatten.using_ints, (rows, -2), {}
                else:
                    node.args = (*self._operands(self._nodes[use.input], stored, own.bits), *node.args[2:])

    def _rows(self, tokens: fx.Node, integers: fx.Node, scales: fx.Node, bits: int) -> fx.Node:
        """In plain operators, which every runtime has. They touch only the rows that are looked up."""
        call, floats = self._call, self._serving.meta["val"].dtype
        steps = call(_ATEN.embedding.default, integers, tokens)
        if bits == 4:
            high = call(_ATEN.div.Tensor_mode, steps, 16, rounding_mode="floor")
            steps = call(_ATEN.cat.default, [high, call(_ATEN.bitwise_and.Scalar, steps, 15)], -1)
        steps = call(_ATEN._to_copy.default, steps, dtype=floats)
        steps = call(_ATEN.sub.Tensor, steps, 8.0) if bits == 4 else steps
        sizes = call(_ATEN._to_copy.default, call(_ATEN.embedding.default, scales, tokens), dtype=floats)
        groups = call(_ATEN.unflatten.int, steps, -1, [scales.meta["val"].shape[1], -1])
        return call(_ATEN.mul.Tensor, groups, call(_ATEN.unsqueeze.default, sizes, -1))

    def _operands(self, given: fx.Node, stored: list[fx.Node], bits: int) -> tuple[fx.Node, fx.Node]:
        """As torchao has them in `Int8DynamicActivationIntxWeightConfig`, which partitioners know."""
        import torchao.quantization.quant_primitives  # noqa: F401

        call, ops, shape = self._call, torch.ops.torchao, given.meta["val"].shape
        row, byte = [*[1] * (len(shape) - 1), shape[-1]], (torch.int8, -128, 127)
        both = call(ops.choose_qparams_affine.default, given, "ASYMMETRIC", row, *byte, None, None, torch.int8)
        grid = [call(operator.getitem, both, number) for number in (0, 1)]
        rounded = call(ops.quantize_affine.default, given, row, *grid, *byte)
        group, half = [1, shape[-1] // stored[1].meta["val"].shape[1]], 1 << bits - 1
        return (
            call(ops.dequantize_affine.default, rounded, row, *grid, *byte),
            call(ops.dequantize_affine.default, stored[0], group, *stored[1:], torch.int8, -half, half - 1),
        )

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta = provenance.inherited(self._serving)
        args, kwargs = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with self._mode:
            node.meta["val"] = target(*args, **kwargs)
        return node

    def _constant(self, value: Tensor) -> fx.Node:
        name = f"fixed_weight_{len(self._added)}"
        with self._graph.inserting_before(next(iter(self._graph.nodes))):
            node = self._graph.placeholder(f"b_{name}")
        node.meta["val"], self._added[name] = self._mode.from_tensor(value, static_shapes=True), value
        self._specs[node.name] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True)
        return node

    def finished(self) -> ExportedProgram:
        program, graph = self._program, self._graph
        written = set(program.graph_signature.buffers_to_mutate.values())
        for node in (node for node in reversed(graph.nodes) if node.op == "call_function" and not node.is_impure()):
            # A check of its type is all that may still read what a layer has left behind.
            if all(each.target is _ATEN._assert_tensor_metadata.default for each in node.users):
                for dead in (*node.users, node):
                    graph.erase_node(dead)
        for node in graph.find_nodes(op="placeholder"):
            spec = self._specs[node.name]
            if not (node.users or spec.target in written) and spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                graph.erase_node(node)
        self._module.recompile()
        specs = [self._specs[node.name] for node in graph.nodes if node.op == "placeholder"]
        kept = {spec.target for spec in specs}
        tensors = {name: value for name, value in program.state_dict.items() if name in kept} | self._added
        signature = ExportGraphSignature(specs, program.graph_signature.output_specs)
        edited: ExportedProgram = program._update(self._module, signature, state_dict=tensors)
        return edited
