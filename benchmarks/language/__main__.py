"""SmolLM2-135M in 4 bits: KL divergence against bytes, for `opdrift fix` and for other tools.

python -m benchmarks.language --out DIR [--peers PACKAGES] [--llama-cpp BIN] [--only hqq-32 fix-105MB ...]

docs/measurements.md says how to install the peers. Results that DIR holds are kept.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.overhead import cost
from tests.models.smollm2_checkpoint import NAME

STEPS = Path(__file__).with_name("steps.py")
EXPORT = """\
-m executorch.extension.llm.export.export_llm base.checkpoint=model.pth base.params=model.json
backend.xnnpack.enabled=True model.use_kv_cache=True model.use_sdpa_with_kv_cache=True export.max_seq_length=128
export.max_context_length=128 export.output_name=model.pte quantization.embedding_quantize="8,0"
quantization.qmode=8da4w quantization.group_size=32""".split()  # noqa: SIM905
SIZES = {"fix-126MB": "126MB", "fix-105MB": "105MB", "fix-92MB": "92MB"}
PEERS = ["torchao-awq", "torchao-gptq", "nncf", "nncf-mixed", "Q4_0", "Q4_1", "IQ4_NL", "Q4_K_M"]
QUIET = {"OMP_WAIT_POLICY": "PASSIVE"}


def step(*words, **environment):
    """What a function of steps.py returns, or else the last line of its failure."""
    done = subprocess.run([sys.executable, STEPS, *words], env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        return {"failed": done.stderr.strip().rpartition("\n")[2]}
    return json.loads(done.stdout.splitlines()[-1])


def built(name, command, file):
    start = time.monotonic()
    _, peak = cost([sys.executable, *command], QUIET)
    seconds = time.monotonic() - start
    shutil.copyfile(file, f"{name}.pte")
    return step("program", f"{name}.pte") | {"seconds": round(seconds), "peak MB": round(peak)}


def measured(name, arguments):
    if name == "hqq-32":
        return built(name, EXPORT, "model.pte")
    if name == "check":
        command = ["-m", "opdrift", "run", "--text", "text.txt", "--tokenizer", NAME, "--out", name, *EXPORT]
        return built(name, command, "model.pte")
    if name in SIZES:
        command = ["-m", "opdrift", "fix", "check", "--out", name, "--max-size", SIZES[name]]
        return built(name, command, f"{name}/fixed.pte")
    return step("peer", name, PYTHONPATH=arguments.peers, PATH=f"{arguments.llama_cpp}:{os.environ['PATH']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peers", default="")
    parser.add_argument("--llama-cpp", default="")
    parser.add_argument("--only", nargs="+", default=["hqq-32", "check", *SIZES, *PEERS, "speed"])
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    os.chdir(arguments.out)
    if not Path("model.pth").exists():
        assert not (failure := step("prepare")), failure
    for name in arguments.only:
        if name == "speed":
            print("tokens a second:", step("speed", *sorted(map(str, Path().glob("[!m]*.pte")))))
            continue
        if not (file := Path(f"{name}.json")).exists():
            file.write_text(json.dumps(measured(name, arguments)))
        print(name, file.read_text(), flush=True)


if __name__ == "__main__":
    main()
