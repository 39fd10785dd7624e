"""Shows the inside of a delegate that opdrift does not know: its graph is compiled once more, with more outputs."""

import copy
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails
from torch import fx
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.utils import _pytree as pytree

from opdrift.engine.graph.ir import TensorSpec
from opdrift.engine.hooks import family
from opdrift.engine.record import provenance
from opdrift.engine.record.data import Exposed, Interior, Tap


def interior_of(module: Any) -> Interior:
    """Of a `LoweredBackendModule`. Further outputs can undo a fusion, so a plain run has to confirm the result."""
    program = copy.deepcopy(module.original_module)
    output = program.graph.output_node()
    taps, nodes = [], dict[fx.Node, TensorSpec]()
    for value, holder in provenance.holders(program.graph).items():
        # Dequantized, as a model's own outputs are: OpenVINO has no integers between the two conversions.
        node, quantizer = holder, provenance.quantizer_after(holder)
        if quantizer and all(
            provenance.converts(user) and user.args[1:] == quantizer.args[1:] for user in holder.users
        ):
            node = next(filter(provenance.converts, quantizer.users), quantizer)
        spec = TensorSpec.of(node.meta.get("val"))
        if spec and holder.op == "call_function" and node not in output.args[0] and _varies(node, program):
            nodes[node] = spec
            taps.append(Tap(value, node.name))
    if not nodes:
        return Interior()
    output.args = ((*output.args[0], *nodes),)
    output.meta.pop("val", None)
    program.graph_module.recompile()
    program.graph_signature.output_specs += [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in nodes
    ]
    for entry in program.module_call_graph[:1]:
        if entry.signature is not None:
            entry.signature.out_spec = pytree.tree_structure(tuple(range(len(program.graph_signature.user_outputs))))
    backend: Any = next(kind for kind in family(BackendDetails) if kind.__name__ == module.backend_id)
    result = backend.preprocess(program, module.compile_specs)
    if _named(result.data_store_output) - _named(module.named_data_store_output):
        raise ValueError("with further outputs it needs other weights")
    return Interior(tuple(taps), detail=Exposed(bytes(result.processed_bytes), {n.name: s for n, s in nodes.items()}))


def _varies(node: fx.Node, program: Any) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (each := pending.pop()).name in program.graph_signature.user_inputs:
            return True
        pending += (read for read in each.all_input_nodes if read not in seen)
        seen.update(each.all_input_nodes)
    return False


def _named(store: Any) -> set[str]:
    return set(store.pte_data) if store else set()
