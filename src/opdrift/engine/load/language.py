"""A model that predicts tokens: how to tell it by its graph, and the calls that give it a text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from opdrift.core.errors import BadInput
from opdrift.core.job import Text
from opdrift.engine.graph import operators, weighted
from opdrift.engine.graph.ir import Graph, Node, Ref, Sample, TensorSpec, carried
from opdrift.engine.graph.quantization import is_conversion

_PRODUCTS = ("linear", "addmm", "mm", "matmul")
_AFTER_THE_HEAD = ("add", "mul", "div", "tanh", "log_softmax", "_log_softmax")
_FEWEST_TOKENS = 32
_LONGEST_WINDOW = 256
_STEPPED_WINDOW = 32
"""For a model that takes one token a call. Its graph does not say how many its cache holds."""


@dataclass(frozen=True)
class LanguageModel:
    """Its first output has a logit for each row of an embedding, in which its first integer input is looked up."""

    graph: Graph
    tokens: int
    """The place of that input."""
    head: Node

    @staticmethod
    def of(graph: Graph) -> "LanguageModel | None":
        spec = graph.output_specs[0] if graph.outputs else None
        if not (spec and spec.dtype.is_floating_point and spec.shape and isinstance(graph.outputs[0], Ref)):
            return None
        head = _source(graph, graph.outputs[0].name, _AFTER_THE_HEAD)
        if operators.stem(head.target) not in _PRODUCTS:
            return None
        fitting = (each for each in weighted.layers(graph).values() if each.embeds and each.shape[0] == spec.shape[-1])
        uses = sorted((use.input for layer in fitting for use in layer.uses), key=graph.position.__getitem__)
        integers = [node for node in graph.inputs if node.spec and not node.spec.dtype.is_floating_point]
        given = [next(filter(integers.__contains__, graph.ancestors([name])), None) for name in uses]
        # A classifier may have as many classes as its table of token types has rows.
        if spec.shape[-1] < _FEWEST_TOKENS or not integers or integers[0] not in given:
            return None
        # In a model that translates, the last lookup is the decoder's.
        return LanguageModel(graph, graph.inputs.index([*filter(None, given)][-1]), head)

    @property
    def _inputs(self) -> tuple[Node, ...]:
        return self.graph.inputs[: len(self.graph.inputs) - len(carried(self.graph))]

    @property
    def spec(self) -> TensorSpec:
        spec = self.graph.inputs[self.tokens].spec
        assert spec is not None
        return spec

    def rows(self, sample: Sample, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Which of a call's predictions are not for padding; and the token that follows each in the call, or -1."""
        tokens, count = torch.atleast_1d(sample[self.tokens]), logits.shape[:-1].numel()
        if count != tokens.numel():
            return torch.ones(count, dtype=torch.bool), torch.full([count], -1)
        masks = (v for node, v in zip(self._inputs, sample, strict=False) if "mask" in node.name and torch.is_tensor(v))
        real = next((v != 0 for v in masks if v.shape == tokens.shape and not v.is_floating_point()), tokens >= 0)
        following = tokens.long().masked_fill(~real, -1).roll(-1, -1)
        following[..., -1] = -1
        return real.flatten(), following.flatten()

    def windows(self, text: Text, tokens: Sequence[int]) -> list[list[int]]:
        """These of the text's tokens, in pieces that fill the model's context."""
        least, most = self._lengths
        length = _STEPPED_WINDOW if self.graph.state and most == 1 else max(least, min(most, _LONGEST_WINDOW))
        step = max(length - len(text.start), 1)
        pieces = ([*text.start, *tokens[at : at + step]][:length] for at in range(0, len(tokens), step))
        return [piece for piece in pieces if len(piece) >= least]

    @property
    def _lengths(self) -> tuple[int, int]:
        """The fewest and the most tokens of one call."""
        axis, most = dict(self.spec.declared).get(len(self.spec.shape) - 1), self.spec.shape[-1]
        return axis.size(axis.low) if axis else most, most

    def calls(self, window: Sequence[int], stepping: bool = False) -> Iterator[Sample]:
        """As few as the model allows. With `stepping`, a model with a cache gets a prompt and then a token a call."""
        least, most = self._lengths
        first = min(most, max(len(window) // 4, 1) if stepping and self.graph.state and least == 1 else len(window))
        ends = [0, *range(first, len(window) + 1)]
        for start, end in pairwise(ends):
            yield tuple(self._input(node, window[start:end], start) for node in self._inputs)

    def _input(self, node: Node, tokens: Sequence[int], start: int) -> Any:
        spec, own = node.spec, self.spec
        along = bool(spec and spec.shape) and spec is not None and spec.shape[-1] == own.shape[-1]
        if node is self.graph.inputs[self.tokens]:
            values = torch.tensor(tokens)
        elif spec and "pos" in node.name and not spec.dtype.is_floating_point:  # a lone one is the first token's
            values = torch.arange(start, start + (len(tokens) if along else 1))
        elif spec and "mask" in node.name and along and len(spec.shape) == len(own.shape) and not self.graph.state:
            values = torch.ones(len(tokens))
        else:
            raise BadInput(
                f"has the input {node.name}, which opdrift cannot make from text. It can make tokens, their "
                "positions and a mask of ones. Save whole samples, and give them with --inputs."
            )
        assert spec is not None
        return values.to(spec.dtype).reshape([*[1] * (len(spec.shape) - 1), -1][: len(spec.shape)])


def first_calls(graph: Graph, text: Text, decode: int, name: object) -> list[Sample]:
    """Those of the text's first window, less the room to decode. Refuses a text that the model cannot take."""
    if (model := LanguageModel.of(graph)) is None:
        raise BadInput(f"{name}: does not take tokens and return logits for them first, so it takes no --text.")
    spec, rows = model.spec, model.head.spec.shape[-1] if model.head.spec else 0
    if (highest := max((*text.start, *text.measured, *text.spare))) >= rows:
        raise BadInput(f"{name}: knows {rows:,} tokens, and the text has number {highest:,}. Give its own tokenizer.")
    if not spec.shape or any(size != 1 for n, size in enumerate(spec.shape[:-1]) if n not in spec.dynamic):
        raise BadInput(f"{name}: takes tokens as {list(spec.shape)}. For --text, export it with a batch of one.")
    if not (windows := model.windows(text, text.measured)):
        raise BadInput(
            f"{name}: takes {spec.shape[-1]:,} tokens a call, and only {len(text.measured):,} are to be measured. "
            "Give a longer text, or raise --max-tokens."
        )
    try:
        return list(model.calls(windows[0][: max(len(windows[0]) - decode, 1)]))
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None


def _source(graph: Graph, name: str, past: Sequence[str]) -> Node:
    """The node that made this value, before operators that move or convert it, and before those in `past`."""
    node = graph.nodes[name]
    while (
        node.is_call
        and len(varying := [each for each in node.reads if each in graph.varying and graph.nodes[each].spec]) == 1
    ):
        target = node.target
        if not (
            operators.stem(target) in past
            or is_conversion(target)
            or operators.is_move(target)
            or operators.is_cast(target)
        ):
            break
        node = graph.nodes[varying[0]]
    return node
