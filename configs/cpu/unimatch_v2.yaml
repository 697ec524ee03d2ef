# UniMatch V2's published network, views, threshold and losses, at the size that two cores can train.
# For so few steps both learning rates are four times higher, and the teacher's memory is shorter:
# at 0.996 it would still average in the untrained head.
model:
  class_path: semiseg.lightning_modules.UniMatchV2
  init_args:
    network:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        encoder_lr: 2.0e-5
    lr: 8.0e-4
    ema_decay: 0.95
data:
  working_size: 416
  batch_size: 2
  crop_size: 168
trainer:
  max_steps: 300
  val_check_interval: 1.0
