from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from steps import exported, run, xnnpack_quantizer

program, inputs = exported(xnnpack_quantizer)
pte = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
loaded = Runtime.get().load_program(pte)
run(loaded.load_method("forward"), inputs)
