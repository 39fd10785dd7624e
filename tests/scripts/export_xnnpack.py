"""Quantizes and lowers for XNNPACK, and runs the result once. It knows nothing of opdrift."""

import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from small_net import SmallNet, batches
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def main(out):
    example, *calibration = batches(4)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
    prepared = prepare_pt2e(torch.export.export(SmallNet().eval(), example).module(), quantizer)
    for batch in calibration:
        prepared(*batch)
    program = torch.export.export(convert_pt2e(prepared), example)
    built = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    out.mkdir()
    (out / "model.pte").write_bytes(built.buffer)
    (out / "graph.txt").write_text(program.graph_module.print_readable(print_output=False))

    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(out / "model.pte")
    print("the script's mean:", float(loaded.load_method("forward").execute([calibration[0][0] / 2])[0].mean()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
