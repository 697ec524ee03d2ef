#!/bin/bash
# `default` against UniMatch V2 on CamVid's 23-label splits: gpu_accuracy.sh CAMVID [options of fit ...]
# Encoder, batch, crop and steps are the same. It resumes. Output goes to $OUT.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/gpu_accuracy}
root=$1
shift

for split in ${SPLITS:-0 1 2}; do
    lists=splits/23/seed$split
    for config in unimatch_v2 default; do
        python train.py fit --config $config --run_dir "$out/${config}_$split" --data.root "$root" \
            --data.labeled "$lists/labeled.txt" --data.unlabeled "$lists/unlabeled.txt" \
            --data.val splits/val.txt --data.test splits/test.txt \
            --data.batch_size 8 --data.unlabeled_batch_size 4 --data.crop_size 518 --data.working_size 700 \
            --trainer.max_steps 1500 --trainer.val_check_interval 0.25 "$@"
    done
    python train.py report "$out"/{unimatch_v2,default}_"$split" --output "$out/report_$split.html"
done
