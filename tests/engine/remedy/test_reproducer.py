import pytest
import torch

from opdrift.engine.protocol import Script
from opdrift.engine.remedy import reproducer, subgraph
from opdrift.engine.survey import capturing


@pytest.mark.parametrize(("run", "status"), [("model(*inputs)", 0), ("[~model(*inputs)[0]]", reproducer.WRONG)])
def test_a_reproducer_compares_boolean_outputs(run, status):
    given = torch.linspace(-1, 1, 6)
    real = capturing.captured(lambda: given > 0)
    drawn = subgraph.synthesized(real, {name: subgraph.Synthetic.of(each) for name, each in real.tensors.items()})
    claim = reproducer.Claim("", "backend", False, 0.5)
    with torch.enable_grad(), pytest.raises(SystemExit) as ended:
        exec(reproducer.source(drawn, claim, Script("", "", f"outputs = {run}"), ""), {})
    assert ended.value.code == status
