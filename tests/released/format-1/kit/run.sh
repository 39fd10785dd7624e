#!/bin/sh
# Dumps the tensors of each sample into dumps/. `sh run.sh N` runs sample N alone.
# Copy model.pte, inputs/ and this script into one folder on the device, and beside them:
#   from your Android build of ExecuTorch: qnn_executor_runner, libqnn_executorch_backend.so
#   from the QNN SDK, version 2.51.0 or newer:
#     lib/aarch64-android/libQnnHtp.so
#     lib/aarch64-android/libQnnSystem.so
#     lib/aarch64-android/libQnnHtpPrepare.so
#     lib/aarch64-android/libQnnHtpV75Stub.so
#     lib/hexagon-v75/unsigned/libQnnHtpV75Skel.so
cd "$(dirname "$0")" || exit 1
export LD_LIBRARY_PATH="$PWD${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" ADSP_LIBRARY_PATH="$PWD"
[ -x qnn_executor_runner ] || chmod +x qnn_executor_runner || exit 1
failed=0
for sample in ${1:-$(seq 0 0)}; do
  out=dumps/sample-$sample
  rm -rf "$out" && mkdir -p "$out/outputs" || exit 1
  ./qnn_executor_runner --model_path model.pte --input_list_path "inputs/list_$sample.txt" \
    --output_folder_path "$out/outputs" --etdump_path "$out/etdump.etdp" \
    --dump_intermediate_outputs --debug_output_path "$out/debug_output.bin" --debug_buffer_size 2792 \
    >"$out/runner.log" 2>&1 || { echo "Sample $sample failed. See $out/runner.log." >&2; failed=1; }
done
exit $failed
