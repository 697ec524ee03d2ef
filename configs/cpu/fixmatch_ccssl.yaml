# FixMatch+CCSSL with a light head on frozen DINOv2-S.
model:
  class_path: semiseg.lightning_modules.FixMatchCCSSL
  init_args:
    network:
      class_path: semiseg.networks.LightViT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        frozen: true
        cache_gb: 8
    lr: 5.0e-3
    lr_warmup: 0.03
    ema_decay: 0.95
    labeled_loss: {balance: 0.3, dice: 1.0}
    threshold: 0.7
    unlabeled_weight: 0.3
    contrast: {cells: 256}
data:
  working_size: 416
  batch_size: 4
  unlabeled_batch_size: 2
  crop_size: 168
  scale_range: [0.75, 1.33]
trainer:
  max_steps: 500
  val_check_interval: 0.2
