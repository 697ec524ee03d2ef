# Robust mutual learning as published, of two networks that are small enough to train on one core.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.LightCNN
      init_args: {encoder: mobilenetv3_small_100.lamb_in1k, encoder_lr: 5.0e-4, dropout: 0.05, drop_path: 0.05}
    transformer:
      class_path: semiseg.networks.LightViT
      init_args:
        encoder: vit_tiny_patch16_224.augreg_in21k_ft_in1k
        encoder_lr: 1.0e-4
        dropout: 0.05
        drop_path: 0.05
    lr: 3.0e-3
    lr_warmup: 0.03
    ema_decay: 0.98
    labeled_loss: {balance: 0.3, dice: 1.0}
    warmup: 0.3
    unlabeled_weight: 0.5
data:
  working_size: 248
  batch_size: 4
  crop_size: 128
  scale_range: [0.75, 1.5]
trainer:
  max_steps: 2000
  val_check_interval: 0.125
