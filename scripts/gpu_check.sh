#!/bin/bash
# All that needs a GPU: its tests, then the speed tables. Nothing is downloaded. Output goes to $OUT.
# With --rehearsal it runs the same steps on a CPU, at a tiny size.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/gpu_check}
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
[ "${1:-}" = --rehearsal ] && export SEMISEG_REHEARSAL=1

python -m pytest -q -m gpu -n "$(($(nproc) / 2))" tests/workflows/test_gpu.py 2>&1 | tee "$out/tests.txt"
tests=$?
python benchmarks/speed.py "$@" 2>&1 | tee "$out/speed.txt"
exit $((tests | $?))
