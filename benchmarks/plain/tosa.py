import sys

# This folder's tosa.py would hide Arm's `tosa` package.
sys.path.append(sys.path.pop(0))

from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from steps import exported, samples

spec = TosaCompileSpec("TOSA-1.0+FP" if sys.argv[2] == "fp32" else "TOSA-1.0+INT")


def quantizer():
    from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config

    return TOSAQuantizer(spec).set_global(get_symmetric_quantization_config(is_per_channel=True))


program, inputs = exported(quantizer)
config = EdgeCompileConfig(_check_ir_validity=False)
lowered = to_edge_transform_and_lower(program, partitioner=[TOSAPartitioner(spec)], compile_config=config)
module = lowered.exported_program().module(check_guards=False)
for sample in samples(inputs):
    with TosaReferenceModelDispatch():
        module(*sample)
lowered.to_executorch()
