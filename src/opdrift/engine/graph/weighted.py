"""The linear layers and embeddings of a graph, in float or quantized, and where their inputs can be scaled."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import CONSTANT, Graph, Node, Ref, refs
from opdrift.engine.graph.quantization import before_conversions, is_conversion, is_dequantize
from opdrift.engine.graph.weights import LINEAR, whole

EMBEDDING = "aten.embedding.default"
_NORMS = {"rms_norm": slice(2, 3), "layer_norm": slice(2, 4)}
"""With the places of their weight and bias."""


@dataclass(frozen=True)
class Format:
    bits: int
    group: int = 0
    """How many weights of a row share a scale; 0 for the whole row."""

    def bytes_for(self, rows: int, columns: int) -> int:
        """The scale of a group has 16 bits, and that of a row 32."""
        scales = 0 if self.bits > 8 else 2 * columns // self.group if self.group else 4
        return rows * (columns * self.bits // 8 + scales)


@dataclass(frozen=True)
class Use:
    """One call of a layer."""

    input: str
    """Before it is quantized."""
    result: Node


@dataclass(frozen=True)
class Layer:
    name: str
    """Its module's path, which is the same in every graph of one model. A module's second layer ends in `#2`."""
    embeds: bool
    shape: tuple[int, int]
    format: Format
    uses: tuple[Use, ...]

    @property
    def bytes(self) -> int:
        return self.format.bytes_for(*self.shape)


def layers(graph: Graph) -> dict[str, Layer]:
    """In running order."""
    found, counts = dict[tuple[str, frozenset[str]], Layer](), Counter[str]()
    last, taken = {node.origin: node for node in graph.calls if node.name in graph.varying and node.spec}, set[object]()
    # What is written in place, as a KV cache may be, reaches the outputs by no edge of the graph.
    for node in (n for n in graph.calls if n.name in graph.varying and (graph.aliased or n.name in graph.live)):
        embeds = operators.stem(node.target) in ("embedding", "embedding_byte", "embedding_4bit", "embedding_2bit")
        if not (embeds or node.target == LINEAR) or (node.origin or node) in taken:
            continue
        given = [ref.name for ref in refs(node.args) if ref.name in graph.varying]
        weight = graph.nodes[node.args[not embeds].name]
        # A quantized embedding can be several operators, which all have the id of the one in float.
        result = last[node.origin] if embeds and node.origin else node
        if len(given) != 1 or weight.name in graph.varying or not (weight.spec and result.spec):
            continue
        if len(weight.spec.shape) != 2 or not result.spec.dtype.is_floating_point:
            continue
        taken.add(node.origin or node)
        path, use = node.scopes[-1][1][0] if node.scopes else "", Use(before_conversions(graph, given[0]).name, result)
        stored = frozenset(each.name for each in graph.ancestors([weight.name]) if each.target == CONSTANT)
        if known := found.get((path, stored)):
            found[path, stored] = replace(known, uses=(*known.uses, use))
            continue
        counts[path] += 1
        shape = weight.spec.shape[0], result.spec.shape[-1] if embeds else weight.spec.shape[1]
        name = path if counts[path] == 1 else f"{path}#{counts[path]}"
        found[path, stored] = Layer(name, embeds, shape, _format(graph, weight, use, shape), (use,))
    return {layer.name: layer for layer in found.values()}


def _format(graph: Graph, weight: Node, use: Use, shape: tuple[int, int]) -> Format:
    assert weight.spec is not None
    if is_dequantize(weight.target):
        given = operators.named_arguments(weight)
        bits, parts = (given.get("quant_max", 127) - given.get("quant_min", -128)).bit_length(), weight.reads[1:]
    else:
        bits, parts = (
            8 * weight.spec.nbytes // max(shape[0] * shape[1], 1),
            tuple(n.name for n in _own_nodes(graph, use)),
        )
    specs = (graph.nodes[name].spec for name in parts if name not in graph.varying)
    tables = [spec.shape for spec in specs if spec and spec.dtype.is_floating_point and len(spec.shape) == 2]
    groups = tables[0][1] if tables and bits <= 8 else 1
    return Format(bits, shape[1] // groups if groups > 1 else 0)


def _own_nodes(graph: Graph, use: Use) -> list[Node]:
    return graph.ancestors([use.result.name], use.input.__eq__)


def weight_of(layer: Layer, graph: Graph) -> torch.Tensor:
    """In floats, as the graph computes with it."""
    use = layer.uses[0]
    if layer.embeds and use.result.target != EMBEDDING:
        name, nodes, given = use.result.name, _own_nodes(graph, use), {use.input: torch.arange(layer.shape[0])}
    else:
        nodes, given = graph.ancestors([name := use.result.args[not layer.embeds].name]), {}
    found: torch.Tensor = whole(Interpreter(graph).run_nodes(nodes, given)[name])
    return found.reshape(layer.shape)


@dataclass(frozen=True)
class Fold:
    """A tensor that only linear layers read, and whose channels can be scaled where it is made, at no cost."""

    readers: tuple[str, ...]
    constants: tuple[str, ...]
    """Each has a value for each channel, as a norm's weight does."""
    maker: str | None = None
    """The layer whose rows make the channels."""


def folds(graph: Graph, known: Mapping[str, Layer]) -> Iterator[Fold]:
    single = [layer for layer in known.values() if not layer.embeds and len(layer.uses) == 1]
    by_result = {layer.uses[0].result.name: layer for layer in single}
    for name in dict.fromkeys(layer.uses[0].input for layer in single):
        ends = _readers(graph, name)
        if name in graph.results or not all(each in by_result for each in ends):
            continue
        readers, node = tuple(by_result[each].name for each in ends), _before_casts(graph, name, alone=False)
        size, stem = known[readers[0]].shape[1], operators.stem(node.target)
        # Each way is a layer, if any, and the arguments that must be scaled with it.
        ways = [(None, node.args[_NORMS[stem]])] if stem in _NORMS and any(node.args[2:3]) else []
        for factor in (_before_casts(graph, r.name) for r in refs(node.args) if stem == "mul" and len(node.reads) == 2):
            maker = by_result.get(factor.name)
            if _is_alone(graph, factor.name) and (maker is None or maker.shape[0] == size):
                ways.append((maker.name, factor.args[2:]) if maker else (None, (Ref(factor.name),)))  # type: ignore[arg-type]
        for own, arguments in ways:
            stored = [_before_casts(graph, ref.name) for ref in refs(arguments)]
            if all(_is_vector(graph, each, size) for each in stored):
                yield Fold(readers, tuple(each.name for each in stored), own)
                break


def _is_vector(graph: Graph, node: Node, size: int) -> bool:
    fixed = node.target == CONSTANT and node.name not in graph.state and _is_alone(graph, node.name)
    return fixed and node.spec is not None and node.spec.shape == (size,)


def _before_casts(graph: Graph, name: str, alone: bool = True) -> Node:
    """As far back as nothing else reads the values on the way. Without `alone`, the first may have many readers."""
    node = graph.nodes[name]
    while operators.is_cast(node.target) and (not alone or _is_alone(graph, node.name)):
        if not _is_alone(graph, node.reads[0]):
            break
        node, alone = graph.nodes[node.reads[0]], True
    return node


def _is_alone(graph: Graph, name: str) -> bool:
    return len(_readers(graph, name)) == 1 and name not in graph.results


def _readers(graph: Graph, name: str) -> list[str]:
    """Of its values, past any rounding of them."""
    found = []
    for reader in graph.readers[name]:
        stem = operators.stem(reader.target)
        if is_conversion(reader.target):
            found += _readers(graph, reader.name)
        elif not ("assert" in stem or stem.startswith(("sym_", "choose_qparams"))):
            found += [] if stem == "type_as" and reader.args[0] != Ref(name) else [reader.name]
    return list(dict.fromkeys(found))
