# FixMatch with class-aware contrastive learning, for a GPU.
model:
  class_path: semiseg.lightning_modules.FixMatchCCSSL
  init_args:
    network:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        encoder_lr: 5.0e-6
    labeled_loss: {balance: 0.3, dice: 1.0}
data:
  batch_size: 8
  unlabeled_batch_size: 4
  crop_size: 518
  working_size: 700
trainer:
  max_steps: 10000
  val_check_interval: 0.05
