#!/usr/bin/env bash
# Run the OpenVINO tests on its AVX2 kernels, if this CPU has AVX-512. A plain run of the tests takes the
# newest kernels that the CPU has, so the two runs cover both sets. Without AVX-512 this does nothing.
#
# usage: .ci/openvino_avx2.sh REPORT.xml
set -euo pipefail
report=$(realpath -m "${1:?usage: $0 REPORT.xml}")
cd "$(dirname "$0")/.."

# Together these are what oneDNN calls AVX512_CORE.
for flag in avx512f avx512bw avx512dq avx512vl; do
    if ! grep -qw "$flag" /proc/cpuinfo; then
        echo "This CPU has no AVX-512, so OpenVINO has no second instruction set to test."
        exit 0
    fi
done

ONEDNN_MAX_CPU_ISA=AVX2 python3 try.py test tests/devices/openvino --junitxml="$report"
python3 .ci/check_skips.py "$report"
