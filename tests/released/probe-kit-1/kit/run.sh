#!/bin/sh
# Runs each program on each sample, and leaves the outputs in dumps/sample-N/PROGRAM/.
# Copy the .pte files, inputs/, input_list.txt and this script into one folder on the device, and beside them
# ExecuTorch's executor_runner, built with the model's backend. RUNNER can name another with the same flags.
cd "$(dirname "$0")" || exit 1
failed=0
sample=0
while read -r files; do
  for program in model probes-0; do
    out=dumps/sample-$sample/$program
    rm -rf "$out" && mkdir -p "$out" || exit 1
    ${RUNNER:-./executor_runner} --model_path "$program.pte" --inputs "$(echo "$files" | tr ' ' ,)" \
      --output_file "$out/out" </dev/null >"$out/runner.log" 2>&1 ||
      { echo "$program.pte failed on sample $sample. See $out/runner.log." >&2; failed=1; }
  done
  sample=$((sample + 1))
done <input_list.txt
exit $failed
