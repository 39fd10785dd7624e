"""Edits that give a calibrated graph other weights or biases, so that it loses less to rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from opdrift.engine.graph import operators
from opdrift.engine.lower.calibration import Calibration
from opdrift.engine.lower.ranges import quantized_layers, stored_tensor


def replace_tensor(prepared: fx.GraphModule, node: Any, value: torch.Tensor) -> None:
    """Never in place: the user's model has the same tensor."""
    owner, _, name = node.target.rpartition(".")
    is_parameter = isinstance(getattr(prepared.get_submodule(owner), name), torch.nn.Parameter)
    setattr(prepared.get_submodule(owner), name, torch.nn.Parameter(value, False) if is_parameter else value)


def own_tensor(prepared: fx.GraphModule, argument: Any) -> tuple[Any, Any]:
    """As `stored_tensor`, for a constant that one operator alone reads, and does not write."""
    node, tensor = stored_tensor(prepared, argument)
    if node is None:
        return None, None
    twins = [other for other in prepared.graph.find_nodes(op="get_attr") if other.target == node.target]
    alone = sum(len(twin.users) for twin in twins) == len(argument.users) == 1
    reader = next(iter(argument.users), None)
    written = (
        reader is not None
        and reader.op == "call_function"
        and operators.mutates(operators.name_of(reader.target))
        and reader.args[0] is argument
    )
    return (node, tensor.detach()) if alone and not written else (None, None)


def watch_inputs(
    prepared: fx.GraphModule, calls: Calibration, see: Callable[[Any, Any], None], observers: bool = False
) -> None:
    """Run the graph in float without its observers. `see` is shown each layer, or each observer, with its arguments."""
    layers = {node for node, _, _ in quantized_layers(prepared, grouped=True)}

    class Watching(torch.fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node.op == "call_module" or node in layers:
                args, _ = self.fetch_args_kwargs_from_env(node)
                if observers != (node in layers):
                    see(node, args)
                if node not in layers:
                    return args[0] if node.users else None
            return super().run_node(node)

    with torch.no_grad():
        for args, kwargs in calls:
            spec = getattr(prepared, "_in_spec", None)
            inputs = torch.fx._pytree.tree_flatten_spec((args, kwargs), spec) if spec else args
            Watching(prepared).run(*inputs, enable_io_processing=False)


def clip_weights(prepared: fx.GraphModule, calls: Calibration) -> None:
    """Give each weight the range that leaves the least squared error in its layer's result."""
    energies: dict[Any, Any] = {}

    def see(layer: fx.Node, args: Any) -> None:
        by_channel = args[0].movedim(1 - args[1].dim(), 0).reshape(args[0].shape[1 - args[1].dim()], -1)
        energies[layer] = energies.get(layer, 0) + by_channel.square().mean(1)

    watch_inputs(prepared, calls, see)
    for layer, observer, weight in quantized_layers(prepared):
        # An error counts as much as the input that it multiplies. The data may not have stirred every input.
        energy = (energies[layer] + energies[layer].mean() / 100).reshape(-1, 1, weight.shape[1], 1)
        low, high, errors = observer.min_val.clone(), observer.max_val.clone(), []
        rows, factors = weight.reshape(low.numel(), -1), 0.97 ** (torch.arange(16.0) ** 1.5)
        for factor in factors:
            scale, zero = (each.reshape(-1, 1) for each in observer._calculate_qparams(low * factor, high * factor))
            error = (rows / scale).round_().clamp_(observer.quant_min - zero, observer.quant_max - zero) * scale - rows
            grouped = error.square_().reshape(len(energy), -1, weight.shape[1], weight[0, 0].numel())
            errors.append((grouped * energy).reshape(len(rows), -1).sum(1))
        best = factors[torch.stack(errors).argmin(0)].reshape(low.shape)
        observer.min_val, observer.max_val = low * best, high * best


def correct_biases(prepared: fx.GraphModule, calls: Calibration) -> None:
    """Take the mean error that rounding a layer's weight causes out of its bias."""
    layers = {node: observer for node, observer, _ in quantized_layers(prepared)}
    inputs: dict[Any, dict[Any, list[Any]]] = {node: {} for node in layers}

    def see(layer: fx.Node, args: Any) -> None:  # a layer is linear, so its mean input is enough
        total, count = inputs[layer].get(args[0].shape, (0, 0))
        inputs[layer][args[0].shape] = [total + args[0], count + 1]

    watch_inputs(prepared, calls, see)
    for layer, observer in layers.items():
        node, bias = own_tensor(prepared, (*layer.args, None)[2])
        if node is None or not inputs[layer]:
            continue
        stored, weight = stored_tensor(prepared, layer.args[1])
        scale, zero = (each.reshape(-1, *[1] * (weight.dim() - 1)) for each in observer.calculate_qparams())
        rounded = (weight / scale).round().clamp(observer.quant_min - zero, observer.quant_max - zero) * scale
        error = (rounded - stored.meta.get("uncorrected", weight)).detach()
        shift, calls_seen = 0, sum(count for _, count in inputs[layer].values())
        for total, _ in inputs[layer].values():
            result = layer.target(total, error, None, *layer.args[3:], **layer.kwargs)  # type: ignore[operator]
            shift += result.movedim(1 - weight.dim(), 0).reshape(len(bias), -1).mean(1) / calls_seen
        node.meta["uncorrected"] = bias
        replace_tensor(prepared, node, bias - shift)
        if (reader := next(iter(node.users))).op == "call_module":
            getattr(prepared, reader.target)(bias - shift)
