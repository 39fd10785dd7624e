"""The calls with which a causal language model goes on from its prompt."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opdrift.core.errors import BadInput, one_line
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample

_FORM = "It takes a model whose inputs are the tokens [1, n] and their positions, with its KV cache in buffers."


def last_logits(outputs: Sequence[Any]) -> torch.Tensor:
    logits: torch.Tensor = outputs[0]
    return logits.reshape(-1, logits.shape[-1])[-1]


def continuation(
    name: str, graph: Graph, prompt: Iterable[Sample], steps: int, model: Callable[[Sample], list[Any]] | None = None
) -> list[Sample]:
    """A call for each token that PyTorch picks greedily. The target is fed the same tokens.

    `model` makes consecutive calls in place of the graph.
    """
    specs = [node.spec for node in graph.inputs]
    if not graph.state or len(specs) != 2 or not all(s and not s.dtype.is_floating_point for s in specs):
        raise BadInput(f"{name}: --decode cannot drive it. {_FORM} Give other calls with --inputs and --sequence.")
    calls: list[Sample] = []

    def on_graph(sample: Sample) -> list[Any]:
        nonlocal graph
        run = Interpreter(graph)
        graph = run.after(values := run.run(sample, wanted=()))
        return run.outputs(values)

    def call(sample: Sample) -> Sample:
        try:
            token = last_logits((model or on_graph)(sample)).argmax()
        except (RuntimeError, IndexError, AttributeError) as error:
            way_out = "Decode fewer steps, or make the cache longer." if calls else _FORM
            raise BadInput(f"{name}: decode step {len(calls)} fails ({one_line(error)}). {way_out}") from None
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
