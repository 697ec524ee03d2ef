# UniMatch V2's published recipe at the size that two cores can train: small crops and batches,
# few steps, and both learning rates four times higher.
model:
  class_path: semiseg.lightning_modules.UniMatchV2
  init_args:
    network:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        encoder_lr: 2.0e-5
    lr: 8.0e-4
data:
  working_size: 416
  batch_size: 2
  crop_size: 224
trainer:
  max_steps: 220
  val_check_interval: 1.0
