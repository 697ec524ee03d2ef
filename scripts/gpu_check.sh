#!/bin/bash
# All that needs a GPU: its tests, the speed tables, then accuracy against UniMatch V2. Output goes to $OUT.
#   gpu_check.sh CAMVID [tests] [speed] [accuracy]
# Each part stops at its time limit, so the whole takes under 30 minutes. Accuracy resumes when run again.
# With --rehearsal in place of CAMVID it runs the same steps on a CPU, on tiny generated data.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/gpu_check}
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
root=${1:?Give the folder of CamVid, or --rehearsal.}
shift
parts=("$@")
[ $# -eq 0 ] && parts=(tests speed accuracy)
rehearsal=()
if [ "$root" = --rehearsal ]; then
    export SEMISEG_REHEARSAL=1
    rehearsal=(--rehearsal)
fi

status=0
for part in "${parts[@]}"; do
    case $part in
        tests) command=(python -m pytest -q -m gpu -n "$(($(nproc) / 2))" tests/workflows/test_gpu.py) ;;
        speed) command=(python benchmarks/speed.py "${rehearsal[@]}") ;;
        accuracy) command=(python benchmarks/against_unimatch.py --runs "$out/accuracy" "$root") ;;
        *) echo "There is no part called $part. Give tests, speed or accuracy." >&2; exit 2 ;;
    esac
    timeout --kill-after=15 570 "${command[@]}" 2>&1 | tee "$out/$part.txt" || status=1
done
exit $status
