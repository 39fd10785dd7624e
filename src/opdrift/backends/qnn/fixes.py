"""Fixes as lines for a script that lowers for QNN, through Qualcomm's entry point or with a partitioner of its own."""

from collections.abc import Mapping

from opdrift.backend.hints import Choice, Place

_FLAG = "from executorch.backends.qualcomm.utils.constants import QCOM_FALLBACK_NODE"

# The entry point keeps some operators whole for its partitioner, and has no option against that.
_DECOMPOSED = """\
from torch.fx.traceback import get_current_meta
def if_marked(decompose):  # the CPU has kernels only for an operator's decomposition
    return lambda *args, **kwargs: decompose(*args, **kwargs) if "fix_cpu" in get_current_meta().get("custom", {}) else NotImplemented
def decompose_marked(program):
    usual = torch.export.default_decompositions()
    kinds = {node.target for node in program.graph.nodes if marked(node, "cpu") and node.target in usual}
    return program.run_decompositions({kind: if_marked(usual[kind]) for kind in kinds})
program = decompose_marked(program)"""  # noqa: E501

_FALLBACK = """\
from executorch.backends.qualcomm._passes import ResolveDebugHandle, TagQuantIO
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.utils import constants as qcom_keys
from executorch.exir.pass_base import ExportPass, PassResult
class FallBack(ExportPass):
    def call(self, graph_module):
        for node in graph_module.graph.nodes:
            if marked(node, "cpu"):
                node.meta[qcom_keys.QCOM_FALLBACK_NODE] = True
        return PassResult(graph_module, True)
passes_job = {passes_job}get_qnn_pass_manager_cls().get_capture_program_passes()
passes_job[FallBack] = {{qcom_keys.QCOM_PASS_ACTIVATE_KEY: True, qcom_keys.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: {{}}}}
dep_table = {dep_table}get_qnn_pass_manager_cls().get_passes_dependency_for_capture_program()
dep_table |= {{FallBack: [TagQuantIO], ResolveDebugHandle: [*dep_table.get(ResolveDebugHandle, ()), FallBack]}}"""


def lines_for(choice: Choice) -> Mapping[Place, str] | None:
    if choice.change == "float" and choice.operators:
        return {"prepare": f"quantizer.add_discard_ops([{', '.join(f'torch.ops.{op}' for op in choice.operators)}])"}
    if choice.change != "cpu" or not (choice.operators or choice.by_marks):
        return None
    names = ", ".join(map(repr, choice.operators))
    if choice.entry is None:
        skipped = f"partitioner.skip_node_op_set = {{*partitioner.skip_node_op_set, {names}}}"
        return {"partitioner": skipped if names else f"{_FLAG}\n{choice.sparing('QCOM_FALLBACK_NODE')}"}
    if names:
        own = "*(skip_node_op_set or ()), " * ("skip_node_op_set" in choice.entry)
        return {"arguments": f"skip_node_op_set = {{{own}{names}}}"}
    given = {name: f"{name} or " * (name in choice.entry) for name in ("passes_job", "dep_table")}
    return {"program": _DECOMPOSED, "arguments": _FALLBACK.format(**given)}
