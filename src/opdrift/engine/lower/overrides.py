"""Edits for single operators of a prepared graph. They change its observers, which works for any quantizer.

Only observers are called as modules.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from opdrift.engine.lower import factors
from opdrift.engine.lower.ranges import follow_input, stem_of, swap_observers

_PRODUCTS = ("matmul", "bmm", "mm")


def leave_in_float(prepared: fx.GraphModule, nodes: list[fx.Node]) -> None:
    for node in nodes:
        node.meta.pop("quantization_annotation", None)
    for observer in prepared.graph.find_nodes(op="call_module"):
        source = observer.args[0]
        # A quantized operator's result stays quantized, whoever reads it.
        if source.op != "call_function" or "quantization_annotation" not in source.meta:
            for user in list(observer.users):
                if user in nodes or (user.op == "output" and source in nodes):
                    user.replace_input_with(observer, source)
        if not observer.users:
            prepared.graph.erase_node(observer)
    prepared.recompile()


def recalibrate(prepared: fx.GraphModule, nodes: list[fx.Node], kind: str) -> None:
    from torchao.quantization.pt2e import observer as kinds

    old = {getattr(prepared, str(user.target)) for node in nodes for user in node.users if user.op == "call_module"}
    make = getattr(kinds, kind)
    # A range that is fixed, derived or found at run time is not calibration's to choose.
    free = [o for o in old if hasattr(o, "min_val") and not getattr(o, "is_dynamic", False)]
    new = {o: make(dtype=o.dtype, qscheme=o.qscheme, quant_min=o.quant_min, quant_max=o.quant_max) for o in free}
    swap_observers(prepared, new)


def widen(
    prepared: fx.GraphModule,
    nodes: list[fx.Node],
    results: list[fx.Node],
    evened: list[fx.Node],
    make: Callable[[], Any],
    both_factors: bool,
) -> None:
    """`nodes` read and write 16 bits, and `results` only write them. `evened` layers get factors in 16 bits."""
    nodes = [*nodes, *factors.before_layers(prepared, [layer for layer in evened if layer not in nodes])]
    twins: dict[Any, Any] = {}
    for observer in prepared.graph.find_nodes(op="call_module"):
        source, name = observer.args[0], f"{observer.target}_wide"
        writes = source in nodes or source in results
        readers = [user for user in observer.users if user in nodes or (user.op == "output" and writes)]
        if not both_factors:
            readers = [each for each in readers if stem_of(each) not in _PRODUCTS or each.args[0] is observer]
        old = getattr(prepared, observer.target)
        layers = (user for user in observer.users if str(user.target).startswith(("aten.linear", "aten.conv")))
        if hasattr(old, "obs_or_fqs") or any(observer in layer.args[1:] for layer in layers) or not (readers or writes):
            continue  # weights and biases stay as they are
        setattr(prepared, name, twins.setdefault(old, make()))
        # The rest of the graph goes on writing and reading 8 bits.
        direct = writes or source.op != "call_function"
        with prepared.graph.inserting_before(observer if direct else observer.next):
            wide = prepared.graph.call_module(name, (source if direct else observer,))
            # Arm's passes take a layer's result for as narrow as its input, until it changes its scale once more.
            if readers and source in results and source not in nodes:
                setattr(prepared, f"{name}_first", first := make())
                first.quant_min, first.quant_max = first.quant_min + 256, first.quant_max - 256
                wide.target = f"{name}_first"
                wide = prepared.graph.call_module(name, (wide,))
        for user in readers:
            user.replace_input_with(observer, wide)
            follow_input(prepared, user, old, twins[old])
        # A ReLU that is fused into its layer clips at the range's end, and a symmetric range does not end at zero.
        clips = str(source.target).startswith(("aten.relu", "aten.hardtanh", "aten.clamp"))
        if writes and clips and (layer := source.args[0]).op == "call_function":
            with prepared.graph.inserting_before(source):
                source.replace_input_with(layer, prepared.graph.call_module(name, (layer,)))
        if not observer.users:
            prepared.graph.erase_node(observer)
        elif writes:
            observer.replace_input_with(source, wide)
    prepared.recompile()


def halve_ranges(prepared: fx.GraphModule, nodes: list[fx.Node]) -> None:
    """In each module, the widest range of these nodes' results. In a norm that comes in pieces, it is the squares'."""
    ranges: dict[str, list[Any]] = {}
    for node in nodes:
        observers = (getattr(prepared, str(user.target)) for user in node.users if user.op == "call_module")
        own = [each for each in observers if type(each).__name__ in ("MinMaxObserver", "MovingAverageMinMaxObserver")]
        ranges.setdefault(str(node.meta.get("nn_module_stack")), []).extend(own)
    for widest in {max(each, key=lambda o: o.max_val - o.min_val) for each in ranges.values() if each}:
        widest.min_val, widest.max_val = widest.min_val / 2, widest.max_val / 2
