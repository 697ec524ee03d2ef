# Self-training on cached DINOv2-S features, with one network.
model:
  class_path: semiseg.lightning_modules.Cached
  init_args:
    network:
      class_path: semiseg.networks.GuidedViT
      init_args: {encoder: vit_small_patch14_dinov2.lvd142m, frozen: true, cache_gb: 8}
    lr: 5.0e-3
    lr_warmup: 0.03
    ema_decay: 0.95
    labeled_loss: {balance: 0.3, dice: 1.0}
    labeled_views: 120
    rare_crops: 0.7
    labeled_dropout: 0.1
    # Labels from a teacher that has not yet learnt the rare classes would keep the student from them.
    warmup: 0.4
    channel_dropout: 0.6
    threshold: 0
    temperature: 0.5
    unlabeled_weight: 0.5
data:
  working_size: 416
  batch_size: 6
  unlabeled_batch_size: 4
  crop_size: 168
  scale_range: [0.75, 1.5]
trainer:
  max_steps: 1000
  val_check_interval: 0.25
