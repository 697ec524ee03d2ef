# A light head on DINOv2-S features that are computed once per image. The quickest recipe.
model:
  class_path: semiseg.lightning_modules.Cached
  init_args:
    network:
      class_path: semiseg.networks.LightViT
      init_args: {encoder: vit_small_patch14_dinov2.lvd142m, frozen: true, cache_gb: 8}
    lr: 5.0e-3
    lr_warmup: 0.03
    ema_decay: 0.95
    threshold: 0.5
    unlabeled_weight: 0.3
    labeled_loss: {balance: 0.3, dice: 1.0}
data:
  working_size: 416
  batch_size: 4
  unlabeled_batch_size: 2
  crop_size: 224
  scale_range: [1, 1]
trainer:
  max_steps: 400
  val_check_interval: 1.0
