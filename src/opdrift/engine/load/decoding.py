"""The calls with which a causal language model goes on from its prompt."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opdrift.core.errors import BadInput, one_line
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample

_FORM = "It takes a model whose inputs are the tokens [1, n] and their positions, with its KV cache in buffers."


def last_logits(outputs: Sequence[Any]) -> torch.Tensor:
    logits: torch.Tensor = outputs[0]
    return logits.reshape(-1, logits.shape[-1])[-1]


class Decoded:
    """The prompt, then a call for each token that PyTorch picks greedily. The target is fed the same tokens."""

    def __init__(self, name: str, graph: Graph, prompt: Iterable[Sample], steps: int) -> None:
        self._prompt, self._calls = prompt, _continuation(name, graph, prompt, steps)

    def __iter__(self) -> Iterator[Sample]:
        yield from self._prompt
        yield from self._calls


def _continuation(name: str, graph: Graph, prompt: Iterable[Sample], steps: int) -> list[Sample]:
    specs = [node.spec for node in graph.inputs]
    if not graph.state or len(specs) != 2 or not all(s and not s.dtype.is_floating_point for s in specs):
        raise BadInput(f"{name}: --decode cannot drive it. {_FORM} Give other calls with --inputs and --sequence.")
    calls: list[Sample] = []

    def call(sample: Sample) -> Sample:
        nonlocal graph
        run = Interpreter(graph)
        try:
            values = run.run(sample, wanted=())
            token = last_logits(run.outputs(values)).argmax()
        except (RuntimeError, IndexError, AttributeError) as error:
            way_out = "Decode fewer steps, or make the cache longer." if calls else _FORM
            raise BadInput(f"{name}: decode step {len(calls)} fails ({one_line(error)}). {way_out}") from None
        graph = run.after(values)
        tokens, positions = sample
        # A lone position is that of the first token.
        after = positions.flatten()[-1] + (1 if positions.numel() == tokens.numel() else tokens.numel())
        return token.to(tokens.dtype).reshape([1] * tokens.dim()), after.reshape([1] * positions.dim())

    for sample in prompt:
        following = call(sample)
    if not all(spec and spec.admits(tuple(value.shape)) for spec, value in zip(specs, following, strict=True)):
        raise BadInput(
            f"{name}: takes no single token, so it cannot decode. Make that axis dynamic in ModelDynamicShapes."
        )
    for _ in range(steps):
        calls.append(following)
        following = call(following)
    return calls
