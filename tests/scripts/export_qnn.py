"""Quantizes and lowers through Qualcomm's wrapper. It knows nothing of opdrift."""

import sys
from pathlib import Path

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.utils import utils as qnn
from small_net import SmallNet, batches
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

example, *calibration = batches(4)
prepared = prepare_pt2e(torch.export.export(SmallNet().eval(), example, strict=True).module(), QnnQuantizer())
for batch in calibration:
    prepared(*batch)
options = qnn.generate_htp_compiler_spec(use_fp16=False)
specs = qnn.generate_qnn_executorch_compiler_spec(soc_model=qnn.QcomChipset.SM8550, backend_options=options)
built = qnn.to_edge_transform_and_lower_to_qnn(convert_pt2e(prepared), example, specs).to_executorch()
Path(sys.argv[1]).mkdir()
(Path(sys.argv[1]) / "model.pte").write_bytes(built.buffer)
