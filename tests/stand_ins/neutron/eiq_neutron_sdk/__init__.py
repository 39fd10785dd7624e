"""A stand-in for NXP's SDK. Its compiler makes one NeutronGraph operator, whose microcode is the IR itself."""

import os
import struct
from pathlib import Path
from types import SimpleNamespace

import flatbuffers
from ai_edge_litert import schema_py_generated as tflite

CHIP = SimpleNamespace(name="imxrt700", subsystem=False, hwVersion=2, numMacs=8, numPipes=8, numUnits=1)


def compile_model(ir, context):
    if Path(os.environ["STANDIN_FAULT"]).read_text() == "compiler":
        os._exit(7)
    ir = bytes(ir)
    model = tflite.ModelT.InitFromPackedBuf(ir)
    graph = model.subgraphs[0]

    def tensor(content):
        model.buffers.append(tflite.BufferT(data=list(content)))
        graph.tensors.append(tflite.TensorT(shape=[len(content)], buffer=len(model.buffers) - 1))
        return len(graph.tensors) - 1

    microcode, weights, kernels, scratch = map(tensor, (struct.pack("<I", len(ir)) + ir, b"w", b"k", b"s"))
    custom = tflite.BuiltinOperator.CUSTOM
    model.operatorCodes = [tflite.OperatorCodeT(custom, "NeutronGraph", builtinCode=custom)]
    graph.operators = [tflite.OperatorT(0, [*graph.inputs, microcode, weights, kernels], [*graph.outputs, scratch])]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


neutron_compiler = SimpleNamespace(
    getNeutronTarget=lambda name: CHIP,
    CompilationContext=lambda: SimpleNamespace(compilationOpts=SimpleNamespace()),
    compileModel=compile_model,
)
neutron_library_utils = SimpleNamespace(isNeutronTarget=CHIP.name.__eq__, getNeutronTargets=lambda: [CHIP])
