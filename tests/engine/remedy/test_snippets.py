"""The lines of a fix, pasted into a plain script and run without opdrift, reach the SQNR that the report states."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from pasting import pasted
from stories import JOINED_SCALES, RESIZE, RUNNING_SUM, TESTS, slow

from opdrift.core import targets
from opdrift.core.recipe import Recipe
from opdrift.engine.protocol import Choice, backend_for
from opdrift.engine.record import pickling

pytestmark = pytest.mark.fault_of("1.6")
SCRIPT = TESTS / "scripts/export_model.py"
# Only the second is wrong, so no option for a kind of operator or for a module can name it.
TWO_RESIZES = """
    x = F.interpolate(self.stem(x), scale_factor=2.0, mode="bilinear")
    return self.mix(F.interpolate(x, scale_factor=0.8, mode="bilinear"))
"""
IN_A_MODULE = {
    "forward": "return self.mix(self.shrink(self.grow(self.stem(x))))",
    "init": "self.grow, self.shrink = (nn.Upsample(scale_factor=n, mode='bilinear') for n in (2.0, 0.8))",
}
CONV_AND_TANH = "return torch.tanh(self.mix(self.stem(x)))"


def sqnr_with(snippet, model, target, precision):
    Path("export.py").write_text(pasted(SCRIPT.read_text(), snippet))
    command = [sys.executable, "export.py", model, target, "int8" if precision == "int8" else "float"]
    run = subprocess.run(command, env=os.environ | targets.find(target).environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return float(re.search(r"SQNR (\S+)", run.stdout)[1])


@pytest.mark.parametrize(
    ("target", "precision", "story", "says"),
    [
        ("xnnpack", "fp32", {"forward": RESIZE}, "target_partitioner_configs.pop"),
        slow("xnnpack", "int8", {"forward": JOINED_SCALES}, "apply_recipe"),
        ("xnnpack", "fp32", RUNNING_SUM, "InitializedMutableBufferPass"),
        ("tosa", "int8", IN_A_MODULE, "DontPartitionModule(instance_name='shrink')"),
        ("tosa", "int8", {"forward": JOINED_SCALES}, "apply_recipe"),
        ("qnn", "fp16", {"forward": TWO_RESIZES}, "apply_recipe"),
        slow("neutron-ir", "int8", {"forward": CONV_AND_TANH}, "apply_recipe"),
        slow("xnnpack", "fp32", {"forward": TWO_RESIZES}, "apply_recipe"),
        slow("tosa", "fp32", {"forward": TWO_RESIZES}, "apply_recipe"),
        slow("tosa", "fp32", {"forward": RESIZE}, "DontPartition("),
        slow("qnn", "int8", {"forward": RESIZE}, "skip_node_op_set = {'aten.upsample_bilinear2d.vec'}"),
    ],
)
def test_the_lines_reach_the_stated_sqnr_in_a_plain_script(check, model_file, target, precision, story, says):
    model = model_file(**story)
    fix = check(model, target, precision, "--fix").fix
    assert (fix.verified, says in fix.snippet) == (True, True), fix
    assert len(fix.snippet.splitlines()) <= 10
    # No line goes by a name that export has generated, or puts a function in the place of a vendor's.
    assert not re.search(r"node\.name|\.\w+ = lambda", fix.snippet)
    assert Path("out/fixed.pte").exists() == (target != "neutron-ir")
    assert sqnr_with(fix.snippet, model, target, precision) >= min(fix.after.sqnr_db, 100) - 1


def test_without_the_lines_the_plain_script_is_wrong(cli, model_file):
    assert sqnr_with("", model_file(RESIZE), "xnnpack", "fp32") < 20


def test_a_partitioner_with_the_lines_can_be_copied_for_the_next_diagnosis():
    lines = backend_for(Recipe("xnnpack", "fp32")).lines_for(Choice("cpu"))["partitioner"]
    exec(lines, names := {"partitioner": XnnpackPartitioner(), "__name__": "__main__"})
    copy = pickling.loads(pickling.dumps(names["partitioner"]))
    assert copy.target_partitioner_configs["add.Tensor"].target_name == "add.Tensor"
