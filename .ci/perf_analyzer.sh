# Source this to put Triton's perf_analyzer on the PATH, on Debian or Ubuntu.
# NVIDIA's build in tritonclient 2.51 runs on Debian 12, unlike today's. It links CUDA's runtime, but needs no GPU.

if ! dpkg -s libb64-0d curl >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libb64-0d curl
fi

perf_analyzer="${XDG_CACHE_HOME:-$HOME/.cache}/aionn-perf-analyzer-2.51"
if [ ! -x "$perf_analyzer/path/perf_analyzer" ]; then
    python3 -m pip install --quiet --no-deps --upgrade --target "$perf_analyzer" \
        tritonclient==2.51.0 'nvidia-cuda-runtime-cu12==12.*'
    mkdir -p "$perf_analyzer/path"
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
        "$perf_analyzer/nvidia/cuda_runtime/lib" "$perf_analyzer/bin/perf_analyzer" >"$perf_analyzer/path/perf_analyzer"
    chmod +x "$perf_analyzer/bin/perf_analyzer" "$perf_analyzer/path/perf_analyzer"
fi
export PATH="$perf_analyzer/path:$PATH"
