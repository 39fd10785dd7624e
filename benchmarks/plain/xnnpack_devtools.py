"""ExecuTorch's own way to compare: an ETRecord, an ETDump and `calculate_numeric_gap`."""

import tempfile

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from steps import exported, xnnpack_quantizer

program, inputs = exported(xnnpack_quantizer)
built = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], generate_etrecord=True).to_executorch()
with tempfile.TemporaryDirectory() as folder:
    record = built.get_etrecord()
    record.update_representative_inputs(inputs)
    record.save(f"{folder}/etrecord.bin")
    loaded = Runtime.get().load_program(built.buffer, enable_etdump=True, debug_buffer_size=1 << 24)
    loaded.load_method("forward").execute(inputs)
    loaded.write_etdump_result_to_file(f"{folder}/etdump.etdp", f"{folder}/buffer.bin")
    inspector = Inspector(
        f"{folder}/etdump.etdp", etrecord=f"{folder}/etrecord.bin", debug_buffer_path=f"{folder}/buffer.bin"
    )
    assert len(inspector.calculate_numeric_gap("MSE"))
