# UniMatch V2 with DINOv2-B on coco, as published for 4 GPUs and 925 labels.
# For the authors' split, give --data.labeled and --data.unlabeled, and --data.labeled_fraction null.
# Steps are 20 epochs of (118287 - 925) // 16; scale them for another split.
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
  dataset: coco
  labeled_fraction: 0.00782
  batch_size: 16
  crop_size: 518
trainer:
  max_steps: 146700
  val_check_interval: 7335
