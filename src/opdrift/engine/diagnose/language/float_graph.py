"""The float model as a graph that predicts at every position, in which any part can be rounded again."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opdrift.core.errors import one_line
from opdrift.core.thresholds import NEVER_ROUNDING_DB
from opdrift.engine.diagnose.case import Original
from opdrift.engine.diagnose.language import attention
from opdrift.engine.graph import metrics, operators, weighted
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import CONSTANT, Graph, Node, OperatorName, Ref, Sample, TensorSpec
from opdrift.engine.graph.quantization import is_quantized
from opdrift.engine.load.language import LanguageModel

Run = Sequence[Sample]
"""Consecutive calls, from fresh state."""


class NoFloatGraph(Exception):
    """Why the float model cannot be run, as a clause."""


@dataclass(frozen=True)
class Rounding:
    """What a run of the twin quantizes."""

    weights: Callable[[str], Tensor | None] = lambda name: None
    """Gives a layer's rounded weight, if it is to have one."""
    inputs: Collection[str] = ()
    """The layers whose input gets 8 bits, with a scale for each token."""
    cache: bool = False


@dataclass
class Seen:
    """One layer's part in the calls of a run: a row for each token."""

    inputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    """At its result."""


class FloatGraph:
    def __init__(self, model: LanguageModel, floats: Mapping[str, Tensor]) -> None:
        """`floats` are the weights that the layers had before a script quantized them. Raises `NoFloatGraph`."""
        graph = model.graph
        self.model, self.layers = model, weighted.layers(graph)
        self.weights: dict[str, Tensor] = {}
        for name, layer in self.layers.items():
            if layer.format.bits <= 8 and (name not in floats or floats[name].shape != layer.shape):
                raise NoFloatGraph(f"the float weight of {name} is not known")
            self.weights[name] = floats[name] if layer.format.bits <= 8 else weighted.weight_of(layer, graph)
        self.of_result = {use.result.name: name for name, layer in self.layers.items() for use in layer.uses}
        self.graph = self._at_every_position(self._in_floats(graph))
        self.rounds_cache = any(node.target == attention.CACHE_ROUNDING for node in self.graph.calls)
        own = {
            name: n for name, n in self.graph.nodes.items() if n.target not in (*attention.PLAIN, *attention.UNROUNDED)
        }
        if is_quantized(replace(self.graph, nodes=own)):
            raise NoFloatGraph("it was quantized in other places than linear layers, embeddings and the KV cache")

    def _in_floats(self, graph: Graph) -> Graph:
        constants = {f"{name}.float": weight for name, weight in self.weights.items()}
        nodes = {n: Node(n, CONSTANT, spec=TensorSpec.plain(w.shape, w.dtype)) for n, w in constants.items()}
        nodes |= graph.nodes
        for name, layer in self.layers.items():
            for use in layer.uses:
                given, weight = Ref(use.input), Ref(f"{name}.float")
                own = (weight, given) if layer.embeds else (given, weight, *use.result.args[2:])
                target, kwargs = (weighted.EMBEDDING, {}) if layer.embeds else (use.result.target, use.result.kwargs)
                nodes[use.result.name] = replace(use.result, target=target, args=own, kwargs=kwargs)
        whole = replace(graph, nodes=nodes, constants={**graph.constants, **constants})
        needed = whole.live | {*graph.state, *(node.name for node in graph.inputs)}
        kept = {name: value for name, value in whole.constants.items() if name in needed}
        return replace(whole, nodes={name: node for name, node in nodes.items() if name in needed}, constants=kept)

    def _at_every_position(self, graph: Graph) -> Graph:
        """An exporter saves time by giving the head only the last token."""
        before = graph.ancestors([self.model.head.name], self.of_result.__contains__)
        for node in (node for node in before if node.name in graph.varying):
            last = operators.stem(node.target) in ("select", "slice") and node.args[1:3] == (1, -1)
            if last and (spec := graph.nodes[node.reads[0]].spec) and len(spec.shape) == 3:
                whole = replace(node, target="aten.alias.default", args=node.args[:1])
                return replace(graph, nodes={**graph.nodes, node.name: whole})
        return graph

    def logits(self, run: Iterable[Sample], rounding: Rounding = Rounding()) -> Iterator[Tensor]:
        """For each call, a row for each prediction."""
        return (each for each, _ in self._calls(run, rounding, None))

    def traced(self, run: Run, generator: torch.Generator) -> dict[str, Seen]:
        """With the gradients of the loss on tokens that the model draws itself. Raises `NoFloatGraph`.

        Half the square of such a gradient times an error is, on average, the divergence that the error causes.
        """
        seen = {name: Seen() for name in self.layers}
        for sample, (logits, pairs) in zip(run, self._calls(run, Rounding(), []), strict=True):
            with torch.enable_grad():
                real = logits[self.model.rows(sample, logits)[0]].float()
                drawn = torch.multinomial(real.detach().softmax(-1), 1, generator=generator)[:, 0]
                loss = torch.nn.functional.cross_entropy(real, drawn, reduction="sum")
                gradients = torch.autograd.grad(loss, [result for _, _, result in pairs], allow_unused=True)
            for (name, given, _), gradient in zip(pairs, gradients, strict=True):
                if gradient is None:
                    raise NoFloatGraph(f"no gradient reaches {name}, as behind a custom operator")
                seen[name].inputs.append(given.flatten() if self.layers[name].embeds else given.flatten(0, -2))
                seen[name].gradients.append(gradient.reshape(-1, gradient.shape[-1]))
        return seen

    def _calls(
        self, run: Iterable[Sample], rounding: Rounding, pairs: list[Any] | None
    ) -> Iterator[tuple[Tensor, Any]]:
        graph = self.graph
        for sample in run:
            interpreter = _Running(graph, self, rounding, None if pairs is None else [])
            values = interpreter.run(sample, wanted=())
            with torch.set_grad_enabled(pairs is not None):
                logits = interpreter.outputs(values)[0]
                logits = logits.reshape(-1, logits.shape[-1])
            graph = interpreter.after({name: v.detach() if torch.is_tensor(v) else v for name, v in values.items()})
            yield logits, interpreter.pairs


def checked(model: LanguageModel, original: Original | None, first: Sequence[tuple[Sample, Tensor]]) -> FloatGraph:
    """The twin, if it gives the logits that the user's model gave on its first calls. Raises `NoFloatGraph`."""
    try:
        twin = FloatGraph(model, original.weights() if original else {})
        for (_, pytorch), own in zip(first, twin.logits(call for call, _ in first), strict=True):
            right = pytorch.reshape(-1, pytorch.shape[-1])
            if metrics.sqnr(right, own[-len(right) :]) < NEVER_ROUNDING_DB:
                raise NoFloatGraph("with its float weights, the exported graph does not give the float model's outputs")
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise NoFloatGraph(f"the exported graph does not run with its float weights ({one_line(error)})") from None
    return twin


class _Running(Interpreter):
    def __init__(self, graph: Graph, twin: FloatGraph, rounding: Rounding, pairs: list[Any] | None) -> None:
        super().__init__(graph)
        self._twin, self._rounding, self.pairs = twin, rounding, pairs
        self._own = attention.PLAIN | ({} if rounding.cache else attention.UNROUNDED)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.set_grad_enabled(self.pairs is not None):
            if name := self._twin.of_result.get(node.name):
                return self._layer(name, node, list(args), kwargs)
            # The real operators serve wherever they can, so that the float model does not rest on opdrift's own.
            if self.pairs is not None or self._twin.rounds_cache:
                if node.args[:1] == (OperatorName(attention.UPDATE_CACHE),):
                    cache = kwargs["cache"] if "cache" in kwargs else kwargs["_all_bases"][0]
                    return None, attention.updated_cache(kwargs["value"], cache, kwargs["start_pos"])
                if node.target in self._own:
                    return self._own[node.target](*args, **kwargs)
            return super().call(node, args, kwargs)

    def _layer(self, name: str, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        given = int(self._twin.layers[name].embeds)
        if (weight := self._rounding.weights(name)) is not None:
            args[1 - given] = weight.to(args[1 - given].dtype)
        if name in self._rounding.inputs:
            args[0] = by_token(args[0])
        result = super().call(node, tuple(args), kwargs)
        if self.pairs is not None:
            self.pairs.append((name, args[given].detach(), result.requires_grad_()))
        return result


def by_token(values: Tensor) -> Tensor:
    """Rounded to 8 bits, with a scale and a zero point for each row."""
    low, high = values.amin(-1, True).clamp(max=0), values.amax(-1, True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    return (values / scale).round_().clamp_((first := (low / scale).round()), first + 255) * scale


def harm(errors: Tensor, gradients: Tensor) -> float:
    """The divergence, summed over a run's predictions, that these errors of a layer's results cause.

    One weight's error moves all tokens of a run together, while those of different rows are independent.
    """
    return float((errors * gradients).sum(0).square().sum()) / 2
