"""The samples of a survey: from PyTorch's OpInfo, or from the operators of a model."""

import difflib
import hashlib
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdrift.core.errors import BadInput
from opdrift.core.progress import Progress
from opdrift.core.survey import Catalogue, Drawn
from opdrift.engine.graph import operators
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Node, Ref, Sample, as_bytes, mapped
from opdrift.engine.remedy.subgraph import Subgraph, SubgraphSource
from opdrift.engine.survey import capturing, neighbours

_MOST_READ = 400
"""Of an operator's samples, evenly spread."""
_MOST_KEPT = 32
_FEW = 16
_OWN_EPSILON = 1e-3
_MOST_ELEMENTS = 200_000
_PLAIN_SIZE = 6
"""An operator that decomposes into this many gets half as many cases. Its parts have their own."""
_TELLING = 16
"""Fewer elements may be right by chance."""
_FEW_ELEMENTS = 2.5
"""How much rarer that makes a sample."""


def from_opinfo(wanted: Sequence[str], seed: int, progress: Progress) -> Catalogue:
    """Importing OpInfo changes torch's settings for good, so this needs a process of its own."""
    progress("export", "reading PyTorch's samples")
    from torch.testing._internal.common_methods_invocations import op_db

    infos = {info.full_name: info for info in op_db if info.supports_dtype(torch.float32, "cpu")}
    drawn, seen = list[Drawn](), set[tuple[str, ...]]()
    for name in _chosen(list(infos), wanted):
        progress("export", f"drawing samples of {name}")
        torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        own = _varied(name, _subgraphs(infos[name]), _MOST_KEPT)
        # An alias, such as `absolute`, has a name of its own in OpInfo only if it has other samples.
        if (calls := tuple(each.call for each in own)) not in seen or wanted:
            seen.add(calls)
            drawn += own
    return Catalogue(tuple(infos), drawn)


def from_model(graph: Graph, sample: Sample, wanted: Sequence[str], progress: Progress) -> Catalogue:
    """Each operator once for each set of arguments and shapes that the model gives it."""
    model = SubgraphSource(graph, sample)
    calls: dict[str, dict[str, Node]] = {}
    for node in graph.calls:
        if operators.is_computing(node, graph) and node.name in graph.varying and node.origin:
            calls.setdefault(operators.stem(node.target), {}).setdefault(operators.call_key(node, graph), node)
    drawn = []
    for name in _chosen(list(calls), wanted):
        progress("export", f"cutting out {name}")
        cuts = enumerate(model.cut(node.origin) for node in calls[name].values())
        fit = ((number, own) for number, cut in cuts if (own := cut.with_tensors({})) and _is_fit(own))
        drawn += _varied(name, fit, len(calls[name]))
    digest = hashlib.sha256(repr([list(own) for own in calls.values()]).encode())
    for tensor in model.whole.tensors.values():
        digest.update(as_bytes(tensor).numpy().data)
    return Catalogue(tuple(calls), [replace(each, model=digest.hexdigest()) for each in drawn])


def _chosen(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """A name stands for its variants too, and may lack the words before its last."""

    def spellings(name: str) -> set[str]:
        words = name.split(".")
        return {".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end)}

    known = {name: spellings(name) for name in names}
    for unknown in (each for each in wanted if not any(each in own for own in known.values())):
        near = difflib.get_close_matches(unknown, sorted({word for name in names for word in name.split(".")}))
        way_out = f"Did you mean {' or '.join(near)}?" if near else "Leave --ops out to survey all that there are."
        raise BadInput(f"--ops {unknown}: there is no such operator with float32 samples. {way_out}")
    return [name for name in names if not wanted or not known[name].isdisjoint(wanted)]


def _subgraphs(info: Any) -> Iterator[tuple[int, Subgraph]]:
    samples = []
    with suppress(Exception):  # some need a package or a device that is not there
        samples = list(enumerate(info.sample_inputs_func(info, "cpu", torch.float32, False)))
    found = []
    # An odd step does not fall into the rhythm of the loops that made them.
    for number, sample in samples[:: len(samples) // _MOST_READ | 1]:
        try:
            subgraph = capturing.captured(partial(info.op, sample.input, *sample.args, **sample.kwargs))
        except Exception:  # it is not captured, or PyTorch itself refuses it
            continue
        if max(map(torch.numel, subgraph.tensors.values()), default=0) <= _MOST_ELEMENTS and _is_fit(subgraph):
            found.append((number, _beside_epsilon(subgraph)))
    yield from found
    for number, subgraph in found if len(found) < _FEW else ():
        yield from ((number + len(samples) * (1 + position), own) for position, own in _plainer(subgraph))


def _beside_epsilon(subgraph: Subgraph) -> Subgraph:
    """With values within 1 if it adds an epsilon of its own to their variance. Beside OpInfo's, that hardly counts."""
    norms = (n for n in _computing(subgraph.graph) if operators.kind(n.target) == "norm" and "batch" not in n.target)
    epsilons, first = (operators.named_arguments(node).get("eps") for node in norms), subgraph.sample[0]
    if not any(isinstance(eps, float) and eps >= _OWN_EPSILON for eps in epsilons):
        return subgraph
    smaller = subgraph.with_tensors({subgraph.graph.inputs[0].name: first / first.abs().max()})
    return smaller if smaller and _is_fit(smaller) else subgraph


def _plainer(subgraph: Subgraph) -> Iterator[tuple[int, Subgraph]]:
    """The sample with one argument at its default, by that argument's position.

    Where OpInfo has few samples, they set many options at once. A backend that refuses one would never meet the others.
    """
    graph, node = subgraph.graph, _computing(subgraph.graph)[0]
    given, schema = operators.named_arguments(node), operators.schema(node.target)
    options = [
        (position, argument)
        for position, argument in enumerate(schema.arguments if schema else ())
        if argument.has_default_value()
        and isinstance(given.get(argument.name), int | float | list | tuple)
        and given[argument.name] != argument.default_value
    ]
    for position, argument in options if len(options) > 1 else ():
        if argument.kwarg_only:
            plain = replace(node, kwargs={name: value for name, value in node.kwargs.items() if name != argument.name})
        else:
            plain = replace(node, args=(*node.args[:position], argument.default_value, *node.args[position + 1 :]))
        own = subgraph.with_tensors({}, replace(graph, nodes={**graph.nodes, node.name: plain}))
        if own and _is_fit(own):
            yield position, own


def _computing(graph: Graph) -> list[Node]:
    return [node for node in graph.calls if operators.is_computing(node, graph)]


def _is_fit(subgraph: Subgraph) -> bool:
    """Not if it is random, empty, undefined or in training mode, or computes nothing from an input."""
    graph = subgraph.graph
    computes = any(operators.is_computing(node, graph) and node.name in graph.varying for node in graph.calls)
    for node in graph.nodes.values():
        dropout = operators.named_arguments(node).get("dropout_p") if node.is_call else None
        if node.spec and 0 in node.spec.shape:
            return False
        if node.is_call and ("empty" in node.target or dropout or operators.draws(node, graph)):
            return False
    return computes and not any(map(operators.in_training_mode, graph.calls)) and neighbours.is_finite(subgraph)


def _varied(operator: str, subgraphs: Iterable[tuple[int, Subgraph]], most: int) -> list[Drawn]:
    """Each next sample is the one with the most values of arguments that have not been seen."""
    left: dict[str, tuple[int, Subgraph, dict[str, str]]] = {}
    for number, subgraph in subgraphs:
        left.setdefault(_call(subgraph), (number, subgraph, _arguments(subgraph)))
    seen, drawn = set[tuple[str, str]](), list[Drawn]()
    telling = min(_TELLING, max((_first_tensor(subgraph).numel() for _, subgraph, _ in left.values()), default=0))

    def worth(call: str) -> tuple[object, ...]:
        _, subgraph, arguments = left[call]
        first = _first_tensor(subgraph)
        news = len(arguments.items() - seen)
        # Backends are built for images, and take most operators in that form.
        return bool(news) and first.dim() > 0, not drawn and first.dim() == 4, first.numel() >= _TELLING, news

    while left and len(drawn) < most:
        number, subgraph, arguments = left.pop(call := max(left, key=worth))
        seen |= arguments.items()
        size, lacking = capturing.decomposed(partial(Interpreter(subgraph.graph).run, subgraph.sample))
        fitting, plain = neighbours.fitting(subgraph), pickle.dumps(subgraph)
        rarity = _rarity(operator, subgraph, size) * (_FEW_ELEMENTS if _first_tensor(subgraph).numel() < telling else 1)
        drawn.append(Drawn(operator, number, call, arguments, fitting, rarity, lacking, plain))
    return drawn


def _rarity(operator: str, subgraph: Subgraph, size: int) -> float:
    """Backends have code of their own for the layers of networks and for Core ATen. The rest decomposes into those."""
    if re.search(r"^(masked|linalg|special|fft|torch)\.|^_|loss|entropy|backward", operator):
        return 6 * (1 + size / _PLAIN_SIZE)
    if operator.startswith("nn.functional.") or hasattr(torch.nn.functional, operator):
        return 1
    tags = (getattr(operators.function(node.target), "tags", ()) for node in _computing(subgraph.graph))
    return 1.25 if all(torch.Tag.core in own for own in tags) else 4 * (1 + size / _PLAIN_SIZE)


def _first_tensor(subgraph: Subgraph) -> torch.Tensor:
    return next(value for value in subgraph.sample if isinstance(value, torch.Tensor))


class _Shown(str):
    __slots__ = ()
    __repr__ = str.__str__


def _call(subgraph: Subgraph) -> str:
    graph = subgraph.graph

    def shown(item: Any) -> Any:
        spec = graph.nodes[item.name].spec if isinstance(item, Ref) else None
        return _Shown(f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}") if spec else item

    def text(node: Node) -> str:
        given = mapped(operators.named_arguments(node), shown)
        return f"{node.target}({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    return "; ".join(map(text, _computing(graph)))


def _arguments(subgraph: Subgraph) -> dict[str, str]:
    """With the defaults of those that are left out."""
    graph, found = subgraph.graph, dict[str, str]()

    def shown(item: Any) -> Any:
        spec = graph.nodes[item.name].spec if isinstance(item, Ref) else None
        kind = "" if spec is None or spec.dtype == torch.float32 else f"{str(spec.dtype).removeprefix('torch.')} "
        return _Shown(f"a {len(spec.shape)}-d {kind}tensor") if spec else item

    for node in _computing(graph):
        schema = operators.schema(node.target)
        defaults = {each.name: each.default_value for each in schema.arguments} if schema else {}
        found |= {
            name: repr(mapped(value, shown)) for name, value in (defaults | operators.named_arguments(node)).items()
        }
    return found
