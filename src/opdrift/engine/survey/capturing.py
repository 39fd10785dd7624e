"""Records a call's ATen operators as it runs. That is far quicker than `torch.export`."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._export.verifier import SpecViolationError
from torch.utils._python_dispatch import TorchDispatchMode

from opdrift.engine.graph import operators
from opdrift.engine.graph.ir import CONSTANT, GETITEM, INPUT, Graph, Node, Ref, TensorSpec, mapped
from opdrift.engine.record import pte
from opdrift.engine.remedy.subgraph import Subgraph

# In a model these are parameters, and most backends take the operator only then.
_PARAMETERS = frozenset({"weight", "bias", "running_mean", "running_var"})
_BY_DATA = {torch.Tag.data_dependent_output}


class NotCaptured(Exception):
    """The call is no fixed graph of operators on dense tensors."""


class _Capture(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: dict[str, Node] = {}
        self.given: dict[str, torch.Tensor] = {}
        self._names: dict[int, tuple[str, torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, target = kwargs or {}, operators.name_of(func)
        if not _BY_DATA.isdisjoint(func.tags) or func._schema.is_mutable or func.namespace != "aten":
            raise NotCaptured
        roles = [argument.name for argument in func._schema.arguments]
        own = tuple(self._plain(role, value) for role, value in zip(roles, args, strict=False))
        named = {role: self._plain(role, value) for role, value in kwargs.items()}
        result = func(*args, **kwargs)
        name = self._add(operators.stem(target).strip("_"), target, result, own, named)
        for position, item in enumerate(result if isinstance(result, tuple | list) else ()):
            self._add("item", GETITEM, item, (Ref(name), position), {})
        return result

    def ref(self, tensor: torch.Tensor) -> Ref:
        if id(tensor) not in self._names:
            raise NotCaptured
        return Ref(self._names[id(tensor)][0])

    def _plain(self, role: str, argument: Any) -> Any:
        def leaf(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            if id(item) not in self._names:
                dense = item.contiguous().clone() if item.layout == torch.strided else item
                name = self._add("x", CONSTANT if role in _PARAMETERS else INPUT, dense, (), {})
                self.given[name], self._names[id(item)] = dense, (name, item)
            return self.ref(item)

        return mapped(argument, leaf)

    def _add(self, stem: str, target: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        name = f"{stem}_{len(self.nodes)}"
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_complex() or value.is_quantized:
                raise NotCaptured
            self._names[id(value)] = name, value
        elif not isinstance(value, tuple | list):
            raise NotCaptured
        origin = () if target in (INPUT, CONSTANT) else (name,)
        self.nodes[name] = Node(name, target, args, kwargs, TensorSpec.of(value), origin)
        return name


def captured(call: Callable[[], Any]) -> Subgraph:
    """In inference mode, a composite operator such as `linear` is seen whole, as `torch.export` keeps it."""
    with torch.inference_mode(), _Capture() as capture:
        result = call()
    results = result if isinstance(result, tuple | list) else [result]
    if not results or not all(isinstance(each, torch.Tensor) for each in results):
        raise NotCaptured
    outputs = tuple(dict.fromkeys(map(capture.ref, results)))
    used = Graph(capture.nodes, {}, outputs).ancestors(ref.name for ref in outputs)
    nodes = {node.name: node for node in sorted(used, key=lambda node: node.is_call)}
    given = {name: tensor.clone() for name, tensor in capture.given.items() if name in nodes}
    graph = Graph(nodes, {name: given[name] for name in given if nodes[name].target == CONSTANT}, outputs)
    return Subgraph(graph, tuple(given[node.name] for node in graph.inputs))


class _Decomposing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lacking: dict[str, None] = {}
        self.size = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        table, known = _decompositions(), _is_in_executorch(func)
        with self:
            if func in table and (result := table[func](*args, **kwargs or {})) is not NotImplemented:
                return result
            # A composite operator that ExecuTorch has, such as an upsampling, stays whole.
            if not known and (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        self.size += 1
        if not (func.is_view or func._schema.is_mutable or known):
            self.lacking[func._schema.name.removeprefix("aten::")] = None
        return func(*args, **kwargs or {})


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return dict(torch._decomp.core_aten_decompositions())


@functools.cache
def _is_in_executorch(operator: Any) -> bool:
    """Some operators have a kernel, and are refused all the same since they are not in Core ATen."""
    from executorch.exir.verification.verifier import EXIRATenDialectVerifier

    try:
        EXIRATenDialectVerifier().check_valid_op(operator)
    except SpecViolationError:
        return False
    return pte.has_kernel(operator._schema.name)


def decomposed(call: Callable[[], Any]) -> tuple[int, tuple[str, ...]]:
    """A guess at how many operators are left after decomposing, and at those that ExecuTorch lacks."""
    # After a failure, the lowering will tell.
    with suppress(Exception), torch.inference_mode(), (mode := _Decomposing()):
        call()
    return mode.size, tuple(mode.lacking)
