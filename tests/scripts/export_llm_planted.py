"""ExecuTorch's LLM exporter, with a pass that makes the activation of one layer wrong. It knows nothing of opdrift.

usage: export_llm_planted.py MODULE [the exporter's arguments]
"""

import runpy
import sys

from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from executorch.extension.llm.export.builder import LLMEdgeManager

MODULE = sys.argv.pop(1)


class Planted(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        inside = any(path == MODULE for path, _ in meta.data.get("nn_module_stack", {}).values())
        wrong = inside and op == ops.edge.aten.sigmoid.default
        return super().call_operator(ops.edge.aten.tanh.default if wrong else op, args, kwargs, meta)


lower = LLMEdgeManager.to_edge_transform_and_lower
LLMEdgeManager.to_edge_transform_and_lower = lambda self, partitioners: lower(self, partitioners, [Planted()])
runpy.run_module("executorch.extension.llm.export.export_llm", run_name="__main__")
