"""Edits that give a calibrated graph other weights or biases, so that it loses less to rounding.

They are printed for users' own scripts, so each needs only torch and the functions of this file and of `ranges`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from opdrift.engine.lower.ranges import quantized_layers, stored_tensor

Arguments = tuple[Any, Any]
"""Those of one call of a module: the positional ones, and those by keyword."""


def replace_tensor(prepared: fx.GraphModule, node: Any, value: torch.Tensor) -> None:
    """Never in place: the user's model has the same tensor."""
    owner, _, name = node.target.rpartition(".")
    is_parameter = isinstance(getattr(prepared.get_submodule(owner), name), torch.nn.Parameter)
    setattr(prepared.get_submodule(owner), name, torch.nn.Parameter(value, False) if is_parameter else value)


def own_tensor(prepared: fx.GraphModule, argument: Any) -> tuple[Any, Any]:
    """As `stored_tensor`, for a constant that one operator alone reads."""
    node, tensor = stored_tensor(prepared, argument)
    if node is None:
        return None, None
    twins = [other for other in prepared.graph.find_nodes(op="get_attr") if other.target == node.target]
    alone = sum(len(twin.users) for twin in twins) == len(argument.users) == 1
    return (node, tensor.detach()) if alone else (None, None)


def fresh_copy(inputs: Any) -> Any:
    """A model may write into its inputs."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, inputs)


def watch_inputs(prepared: fx.GraphModule, calls: Iterable[Arguments], see: Callable[[Any, Any], None]) -> None:
    """Run the graph in float without its observers, and show `see` each layer with its arguments."""
    layers = {node for node, _, _ in quantized_layers(prepared, grouped=True)}

    class Watching(torch.fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node.op == "call_module" or node in layers:
                args, _ = self.fetch_args_kwargs_from_env(node)
                if node not in layers:
                    return args[0] if node.users else None
                see(node, args)
            return super().run_node(node)

    with torch.no_grad():
        for args, kwargs in calls:
            spec = getattr(prepared, "_in_spec", None)
            inputs = torch.fx._pytree.tree_flatten_spec((args, kwargs), spec) if spec else args
            Watching(prepared).run(*fresh_copy(inputs), enable_io_processing=False)


def equalize_channels(prepared: fx.GraphModule, calls: Iterable[Arguments]) -> None:
    """Shrink a layer's large input channels where they are made, and enlarge its weights for them to match."""
    layers = {node for node, _, _ in quantized_layers(prepared, grouped=True)}
    peaks: dict[Any, torch.Tensor] = {}

    def source(node: Any) -> Any:
        return source(node.args[0]) if node.op == "call_module" else node

    def readers(node: fx.Node) -> list[Any]:
        found = (readers(user) if user.op == "call_module" else [user] for user in node.users)
        return [reader for each in found for reader in each if "assert" not in str(reader.target)]

    def trailing(layer: fx.Node) -> int:
        """How many axes follow the channels."""
        return int(stored_tensor(prepared, layer.args[1])[1].dim() - 2)

    def see(layer: fx.Node, args: Any) -> None:
        peak = args[0].abs().movedim(-1 - trailing(layer), 0).reshape(args[0].shape[-1 - trailing(layer)], -1).amax(1)
        key = source(layer.args[0])
        peaks[key] = peak.maximum(peaks[key]) if key in peaks and peaks[key].shape == peak.shape else peak

    def makers(node: Any, after: int, channels: int) -> list[tuple[Any, int]] | None:
        """The constants that scale the node's channels, each with the axes after those. None if there are none."""
        kind = str(node.target).split(".")[1].replace("relu_", "relu") if str(node.target).startswith("aten.") else ""
        given = [own_tensor(prepared, argument) for argument in node.args if isinstance(argument, torch.fx.Node)][1:]
        shape = (channels, *[1] * after)
        fits = all(t is not None and t.numel() == channels and t.shape[-len(shape) :] == shape for _, t in given)
        if node in layers and trailing(node) == after and all(each for each, _ in given):
            return [(each, tensor.dim() - 1) for each, tensor in given]
        if kind in ("mul", "layer_norm", "rms_norm") and given and fits and (kind == "mul" or node.args[2]):
            return [(each, after) for each, _ in given]
        same = (
            kind in ("view", "view_copy", "reshape")
            and source(node.args[0]).meta["val"].shape == node.meta["val"].shape
        )
        if (same or kind in ("relu", "dropout") or (kind == "add" and given)) and fits:
            before = makers(made, after, channels) if len(readers(made := source(node.args[0]))) == 1 else None
            return before and before + [(each, after) for each, _ in given]
        return None

    watch_inputs(prepared, calls, see)
    for node, peak in peaks.items():
        users = readers(node)
        if not all(user in layers and own_tensor(prepared, user.args[1])[0] for user in users):
            continue
        if len(axes := set(map(trailing, users))) > 1 or not (made := makers(node, axes.pop(), len(peak))):
            continue
        # As groups, outputs of a group, inputs of a group, and the kernel.
        weights = [own_tensor(prepared, user.args[1]) for user in users]
        grouped = [w.reshape(len(peak) // w.shape[1], -1, w.shape[1], w[0, 0].numel()) for _, w in weights]
        largest = torch.stack([each.abs().amax((1, 3)).flatten() for each in grouped]).amax(0)
        factor = (peak / largest).sqrt().nan_to_num(0, 0)
        factor = torch.where(factor > 0, factor / factor[factor > 0].median(), 1).clamp(1 / 16, 256)
        for (each, weight), split in zip(weights, grouped, strict=True):
            replace_tensor(prepared, each, (split * factor.reshape(len(split), 1, -1, 1)).reshape(weight.shape))
        for each, after in made:
            replace_tensor(prepared, each, stored_tensor(prepared, each)[1].detach() / factor.reshape(-1, *[1] * after))
    for observer in prepared.modules():
        if hasattr(observer, "granularity") and hasattr(observer, "min_val"):
            del observer.min_val, observer.max_val
        elif hasattr(observer, "ch_axis") and hasattr(observer, "min_val"):
            observer.min_val, observer.max_val = torch.tensor([]), torch.tensor([])
            vars(observer)["calibrated"] = False  # Qualcomm's looks at a weight only once
        elif hasattr(observer, "min_val"):
            observer.min_val, observer.max_val = torch.tensor(torch.inf), torch.tensor(-torch.inf)
    with torch.no_grad():
        for args, kwargs in calls:
            prepared(*fresh_copy(args), **fresh_copy(kwargs))


def clip_weights(prepared: fx.GraphModule, calls: Iterable[Arguments]) -> None:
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


def correct_biases(prepared: fx.GraphModule, calls: Iterable[Arguments]) -> None:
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
        weight = stored_tensor(prepared, layer.args[1])[1].detach()
        scale, zero = (each.reshape(-1, *[1] * (weight.dim() - 1)) for each in observer.calculate_qparams())
        error = (weight / scale).round().clamp(observer.quant_min - zero, observer.quant_max - zero) * scale - weight
        shift, calls_seen = 0, sum(count for _, count in inputs[layer].values())
        for total, _ in inputs[layer].values():
            result = layer.target(total, error, None, *layer.args[3:], **layer.kwargs)  # type: ignore[operator]
            shift += result.movedim(1 - weight.dim(), 0).reshape(len(bias), -1).mean(1) / calls_seen
        node.meta["uncorrected"] = bias
        replace_tensor(prepared, node, bias - shift)
        if (reader := next(iter(node.users))).op == "call_module":
            getattr(prepared, reader.target)(bias - shift)
