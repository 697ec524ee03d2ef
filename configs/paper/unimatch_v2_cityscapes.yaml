# UniMatch V2 with DINOv2-B on cityscapes, as published for 4 GPUs and 186 labels.
# For the authors' split, give --data.labeled and --data.unlabeled, and --data.labeled_fraction null.
# Steps are 180 epochs of (2975 - 186) // 8; scale them for another split.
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
    labeled_loss: {ohem_threshold: 0.7, ohem_keep: 200000}
    inference: {window: 798}
data:
  dataset: cityscapes
  labeled_fraction: 0.0625
  batch_size: 8
  crop_size: 798
trainer:
  max_steps: 62640
  val_check_interval: 348
