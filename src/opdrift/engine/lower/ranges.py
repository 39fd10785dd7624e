"""Edits that change how a prepared graph's ranges are chosen. They leave its arithmetic as it is."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from opdrift.engine.graph import operators

Span = tuple[float, float]

_ALL = (-math.inf, math.inf)
_CLAMPS = ("relu", "relu6", "hardtanh", "clamp")
# Outside these, each function is within 1e-4 of a constant.
TOLD_APART: dict[str, Span] = {
    "relu": (0, math.inf),
    "relu6": (0, 6),
    "hardswish": (-3, math.inf),
    "hardsigmoid": (-3, 3),
    "gelu": (-4.2, math.inf),
    "silu": (-12, math.inf),
    "mish": (-12, math.inf),
    "sigmoid": (-9.3, 9.3),
    "tanh": (-5, 5),
}


def swap_observers(prepared: fx.GraphModule, new: dict[Any, Any]) -> None:
    for name, module in list(prepared.named_modules(remove_duplicate=False)):
        if module in new:
            setattr(prepared, name, new[module])
        elif hasattr(module, "obs_or_fqs"):  # a bias takes its scale from these observers
            module.obs_or_fqs = [new.get(source, source) for source in module.obs_or_fqs]


def follow_input(prepared: fx.GraphModule, layer: fx.Node, old: Any, new: Any) -> None:
    """The layer's input has another observer now, and its bias takes its scale from that."""
    for other in (getattr(prepared, str(node.target)) for node in layer.all_input_nodes if node.op == "call_module"):
        if hasattr(other, "obs_or_fqs"):
            other.obs_or_fqs = [new if each is old else each for each in other.obs_or_fqs]


def stored_tensor(prepared: fx.GraphModule, node: Any) -> tuple[Any, Any]:
    """The node of the constant behind an argument, and its tensor; None twice if the argument is computed."""
    while getattr(node, "op", None) == "call_module":
        node = node.args[0]
    if getattr(node, "op", None) != "get_attr":
        return None, None
    owner, _, name = node.target.rpartition(".")
    return node, getattr(prepared.get_submodule(owner), name)


def quantized_layers(prepared: fx.GraphModule, grouped: bool = False) -> Iterator[tuple[fx.Node, Any, torch.Tensor]]:
    """Each linear layer and convolution whose weight is quantized, with the weight's observer and the weight."""
    kinds = tuple(f"aten.{stem}." for stem in operators.LAYERS)
    for node in (node for node in prepared.graph.nodes if str(node.target).startswith(kinds)):
        weight = stored_tensor(prepared, node.args[1])[1]
        if weight is not None and node.args[1].op == "call_module":
            observer = getattr(prepared, node.args[1].target)
            if hasattr(observer, "min_val") and (grouped or not hasattr(observer, "block_size")):
                yield node, observer, weight.detach()


def observe_with(prepared: fx.GraphModule, kind: str) -> None:
    """Choose the range of every activation this way, and allow finer steps than the quantizer's least."""
    from torchao.quantization.pt2e import observer as kinds

    class Clipping(kinds.HistogramObserver):  # type: ignore[misc]
        def calculate_qparams(self) -> Any:
            low, high, shares = self.min_val, self.max_val, self.histogram.double() / self.histogram.sum()
            if not low < high:
                return self._calculate_qparams(low, high)
            edges = torch.linspace(float(low), float(high), len(shares) + 1, dtype=torch.float64)
            if kind == "percentile":  # one value in 10,000 is cut off at each end
                below, above = torch.searchsorted(shares.cumsum(0), torch.tensor([1e-4, 1 - 1e-4]).double())
                return self._calculate_qparams(edges[below].float(), edges[above + 1].float())
            values, factors = (edges[:-1] + edges[1:]) / 2, torch.linspace(1, 0.1, 37).double()[:, None]
            lows, highs = low.clamp(max=0) * factors, high.clamp(min=0) * factors
            cut = ((lows - values).relu() ** 2 @ shares)[:, None] + (values - highs).relu() ** 2 @ shares
            width = 2 * torch.maximum(highs.T, -lows) if self.qscheme == torch.per_tensor_symmetric else highs.T - lows
            best = int((cut + (width / (self.quant_max - self.quant_min)) ** 2 / 12).argmin())
            return self._calculate_qparams(lows[best // len(lows), 0].float(), highs[best % len(lows), 0].float())

    calibrated = (kinds.HistogramObserver, kinds.MinMaxObserver, kinds.MovingAverageMinMaxObserver)
    make = {"minmax": kinds.MinMaxObserver, "histogram": kinds.HistogramObserver}.get(kind, Clipping)
    sources: dict[Any, list[Any]] = {}
    for node in prepared.graph.find_nodes(op="call_module"):
        sources.setdefault(getattr(prepared, node.target), []).append(node.args[0])
    weights, new = {observer for _, observer, _ in quantized_layers(prepared)}, {}
    for old, nodes in sources.items():
        if type(old) in calibrated and not old.is_dynamic and old not in weights and old.quant_max < 1 << 16:
            floats = all(node.meta.get("val", torch.ones(1)).is_floating_point() for node in nodes)
            varies = floats and any(node.op != "get_attr" for node in nodes)
            limits = {"quant_min": old.quant_min, "quant_max": old.quant_max, "eps": 2**-8 / old.quant_max}
            new[old] = (make if varies else kinds.MinMaxObserver)(dtype=old.dtype, qscheme=old.qscheme, **limits)
    swap_observers(prepared, new)


def bound_masks(prepared: fx.GraphModule) -> None:
    """Keep an attention mask's huge negative values out of the ranges, so that they saturate at a finite one."""

    def without_mask(_: Any, args: tuple[torch.Tensor]) -> Any:
        masked = args[0] < -128
        rest = args[0][~masked]
        # 12 below the least score, a softmax leaves 6 millionths. A bare mask does not know the scores.
        floor = float(rest.min()) - 12 if rest.numel() and rest.min() < rest.max() else -255.0
        return args[0].masked_fill(masked, floor) if masked.any() else None

    def without_tail(_: Any, args: tuple[torch.Tensor]) -> Any:
        return args[0].clamp(min=-12) if args[0].numel() and args[0].max() == 0 else None

    def kind(node: fx.Node) -> str:
        return "".join(str(node.target).split(".")[1:2]) if node.op == "call_function" else ""

    # The tensors between a softmax, whole or in pieces, and the product that made its scores.
    pending = [node.args[0] for node in prepared.graph.nodes if "softmax" in kind(node) or kind(node) == "exp"]
    pending += [mask for node in prepared.graph.nodes if "attention" in kind(node) for mask in node.args[3:4] if mask]
    seen, observers = set(), {}
    while pending:
        if (node := pending.pop()) in seen or kind(node).startswith(
            ("matmul", "bmm", "mm", "einsum", "linear", "conv")
        ):
            continue
        seen.add(node)
        pending += node.all_input_nodes
        if node.op == "call_module":
            observers[getattr(prepared, node.target)] = all(kind(user) == "exp" for user in node.users)
    for observer, only_for_exp in observers.items():
        observer.register_forward_pre_hook(without_tail if only_for_exp else without_mask)


def trim_to_readers(prepared: fx.GraphModule) -> None:
    """Keep the values that no reader tells apart out of a range, such as those below -3 before a hard swish."""
    needed: dict[Any, list[Span]] = {}
    known: dict[fx.Node, Span] = {}
    for node in prepared.graph.nodes:
        inputs = [known.get(each, _ALL) for each in node.all_input_nodes]
        if node.op == "call_module":
            # Several tensors can share one observer, as a ReLU's input and result do.
            known[node], (low, high) = inputs[0], _hull([*map(_told_apart, readers_of(node))])
            needed.setdefault(getattr(prepared, node.target), []).append(
                (max(low, inputs[0][0]), min(high, inputs[0][1]))
            )
        elif node.op == "call_function" and stem_of(node) in _CLAMPS:
            known[node] = _told_apart(node)
        elif node.op == "call_function" and (
            operators.is_move(name := operators.name_of(node.target)) or "pool" in name
        ):
            known[node] = _hull([*inputs, (0, 0)])
    for observer, (low, high) in zip(needed, map(_hull, needed.values()), strict=True):
        if (low, high) != _ALL and hasattr(observer, "min_val") and not observer.is_dynamic:
            observer.register_forward_pre_hook(lambda _, args, low=low, high=high: args[0].clamp(low, high))


def _hull(spans: list[Span]) -> Span:
    return (min(low for low, _ in spans), max(high for _, high in spans)) if spans else _ALL


def stem_of(node: fx.Node) -> str:
    return operators.stem(operators.name_of(node.target)) if node.op == "call_function" else ""


def readers_of(node: fx.Node) -> list[fx.Node]:
    found = (readers_of(user) if user.op == "call_module" else [user] for user in node.users)
    return [reader for each in found for reader in each if "assert" not in str(reader.target)]


def _told_apart(reader: fx.Node) -> Span:
    if (stem := stem_of(reader)) in ("hardtanh", "clamp") and not reader.kwargs and len(reader.all_input_nodes) == 1:
        given: Any = (*reader.args[1:], *((-1, 1) if stem == "hardtanh" else (None, None))[len(reader.args) - 1 :])
        return -math.inf if given[0] is None else given[0], math.inf if given[1] is None else given[1]
    return TOLD_APART.get(stem, _ALL)


def add_headroom(prepared: fx.GraphModule) -> None:
    """Calibration sees one value a sample of a tensor such as a norm or a count. At 16 bits it can spare a bit."""
    single: set[Any] = set()
    for node in prepared.graph.nodes:
        read = node.all_input_nodes[:1] if ".expand" in str(node.target) else node.all_input_nodes
        read = [each for each in read if stored_tensor(prepared, each)[0] is None]
        size = node.meta["val"].numel() if isinstance(node.meta.get("val"), torch.Tensor) else 0
        if read and (single.issuperset(read) or (isinstance(size, int) and size == 1)):
            single.add(node)
    for observer in {getattr(prepared, node.target) for node in single if node.op == "call_module"}:
        if type(observer).__name__ == "MinMaxObserver" and observer.quant_max - observer.quant_min in range(
            256, 1 << 16
        ):
            observer.min_val, observer.max_val = observer.min_val.clamp(max=0) * 2, observer.max_val.clamp(min=0) * 2


def set_weight_bits(
    prepared: fx.GraphModule,
    narrow: list[fx.Node],
    wide: list[fx.Node],
    widened: list[fx.Node],
    group: int,
    whole: bool,
) -> None:
    """Give the weights of `narrow` layers 4 bits, or with `whole` all weights, and those of `wide` layers 8.

    With a `group`, so many inputs of a linear layer share a scale, and any layer that does not divide so keeps 8 bits.
    TOSA has no 4-bit weights beside 16-bit activations, so a `widened` layer stays as it is.
    """
    from torchao.quantization.pt2e._affine_quantization import AffineQuantizedMinMaxObserver
    from torchao.quantization.pt2e.observer import MappingType, PerGroup

    new = {}
    for node, observer, weight in quantized_layers(prepared):
        if node in wide:
            observer.quant_min, observer.quant_max = -127, 127
        elif node in widened or not (whole or node in narrow):
            continue
        elif not group:
            observer.quant_min, observer.quant_max = -7, 7
        elif stem_of(node) == "linear" and weight.shape[1] % group == 0:
            new[observer] = AffineQuantizedMinMaxObserver(MappingType.SYMMETRIC, torch.int8, PerGroup(group), -8, 7)
    swap_observers(prepared, new)


def spare_a_bit(prepared: fx.GraphModule, layers: list[fx.Node]) -> None:
    """The weights keep their type and use half of its values, so the backend's 8-bit kernels still take them."""
    for observer in {observer for node, observer, _ in quantized_layers(prepared) if node in layers}:
        observer.min_val, observer.max_val = observer.min_val * 2, observer.max_val * 2


def allow_fine_weights(prepared: fx.GraphModule) -> None:
    """A quantizer may have a least step, of which a layer with small weights then uses only a few."""
    for _, observer, _ in quantized_layers(prepared):
        observer.eps = torch.tensor([2.0**-20])


def fit_biases(prepared: fx.GraphModule) -> None:
    """A bias is stored in 32 bits, in steps of the input's scale times the weight's. Keep those large enough."""
    for node, observer, _ in quantized_layers(prepared):
        bias, source = stored_tensor(prepared, (*node.args, None)[2])[1], node.all_input_nodes[0]
        of_input = getattr(prepared, str(source.target)) if source.op == "call_module" else None
        if bias is not None and of_input is not None and hasattr(of_input, "min_val"):
            step = of_input.calculate_qparams()[0]
            least = bias.detach().abs() / (step * 2**30) * (observer.quant_max - observer.quant_min) / 2
            least = least if observer.max_val.dim() else least.max()
            narrow = torch.maximum(observer.max_val, -observer.min_val) < least
            observer.min_val = torch.where(narrow, -least, observer.min_val)
            observer.max_val = torch.where(narrow, least, observer.max_val)
