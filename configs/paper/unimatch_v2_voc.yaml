# UniMatch V2 with DINOv2-B on voc, as published for 4 GPUs and 366 labels.
# For the authors' split, give --data.labeled and --data.unlabeled, and --data.labeled_fraction null.
# Steps are 60 epochs of (10582 - 366) // 16; scale them for another split.
model:
  class_path: semiseg.lightning_modules.UniMatchV2
  init_args:
    network:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_base_patch14_dinov2.lvd142m
        encoder_lr: 5.0e-6
    lr: 2.0e-4
    threshold: 0.95
    inference: {tile: 4096}
data:
  dataset: voc
  labeled_fraction: 0.03459
  batch_size: 16
  crop_size: 518
trainer:
  max_steps: 38280
  val_check_interval: 638
