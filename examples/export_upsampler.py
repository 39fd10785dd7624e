"""An ordinary export script, which knows nothing of opdrift: python export_upsampler.py FILE.pte"""

import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from upsampler import ModelInputs, ModelUnderTest

program = torch.export.export(ModelUnderTest, ModelInputs)
lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
Path(sys.argv[1]).write_bytes(lowered.to_executorch().buffer)
