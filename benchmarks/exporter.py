"""What `opdrift run` costs beside ExecuTorch's exporter alone, for a Llama with random weights in 8da4w.

python benchmarks/exporter.py --layers 15    # 1.04 billion parameters
python benchmarks/exporter.py --fix          # also the search for better weights in the same size
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from overhead import cost

SIZES = {"dim": 2048, "hidden_dim": 8192, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 32000}
EXPORT = """\
-m executorch.extension.llm.export.export_llm base.checkpoint=model.pth base.params=model.json
backend.xnnpack.enabled=True model.use_kv_cache=True model.use_sdpa_with_kv_cache=True quantization.qmode=8da4w
quantization.group_size=32 export.max_seq_length=128 export.max_context_length=128 export.output_name=model.pte"""
# In a process of its own, whose memory counts for neither side.
WRITE_WEIGHTS = """\
import json, torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
torch.manual_seed(0)
model = construct_transformer(ModelArgs(**json.load(open("model.json"))))
torch.save(model.state_dict(), "model.pth")
print(f"{sum(each.numel() for each in model.parameters()) / 1e9:.2f} billion parameters")"""


def random_text():
    """The weights are random too, so only time and memory mean anything. The goal is one that it must miss."""
    import tokenizers

    words = [f"w{number}" for number in range(SIZES["vocab_size"])]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("text.txt").write_text(" ".join(random.Random(0).choices(words, k=4096)))
    return ["--text", "text.txt", "--tokenizer", "tokenizer.json", "--max-kl", "1e-6"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=15)
    parser.add_argument("--fix", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("model.json").write_text(json.dumps(SIZES | {"n_layers": arguments.layers}))
        subprocess.run([sys.executable, "-c", WRITE_WEIGHTS], check=True)
        text = random_text() if arguments.fix else []
        environment = {"OMP_WAIT_POLICY": "PASSIVE"}
        plain = cost([sys.executable, *EXPORT.split()], environment)
        print(f"the exporter: {plain[0]:.1f} s, {plain[1]:.0f} MB", flush=True)
        own = cost([sys.executable, "-m", "opdrift", "run", "--out", "bundle", *text, *EXPORT.split()], environment)
        report = json.loads(Path("bundle/report.json").read_text())
        print(
            f"under opdrift run: {own[0]:.1f} s, {own[1]:.0f} MB; {own[0] / plain[0]:.2f}x its time and "
            f"{own[1] / plain[1]:.2f}x its memory; {report['verdict']}, with "
            "{compared} of {operators} operators compared".format(**report["coverage"]),
            flush=True,
        )
        if arguments.fix:
            command, start = (
                ["-m", "opdrift", "fix", "bundle", "--max-size", f"{report['size_bytes']}B"],
                time.monotonic(),
            )
            search = cost([sys.executable, *command], environment)
            fix = json.loads(Path("bundle/report.json").read_text())["fix"]
            print(
                f"the search: {search[0]:.1f} s, {search[1]:.0f} MB, in {time.monotonic() - start:.0f} s of wall time; "
                f"{search[1] / plain[1]:.2f}x the exporter's memory; "
                f"{fix['attempts']} proofs; {fix['changes']}"
            )


if __name__ == "__main__":
    main()
