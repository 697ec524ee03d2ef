# ActiveFT's protocol: choose 5% of ADE20K before any label exists, then train on them.
#   rounds --config paper/activeft_ade20k_5 --strategy activeft --budget 1010 --rounds 2 --simulate
# DINO ViT-S/16 is the paper's encoder. It trains a Segmenter; this head and its training settings are ours.
model:
  class_path: semiseg.lightning_modules.Supervised
  init_args:
    network:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_small_patch16_224.dino
        encoder_lr: 1.0e-5
    inference: {tile: 4096}
data:
  dataset: ade20k
  batch_size: 8
  crop_size: 512
trainer:
  max_steps: 20000
