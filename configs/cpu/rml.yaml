# Robust mutual learning of a MobileNet and a light head on frozen DINOv2-S.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.Smp
      init_args:
        encoder: mobilenetv3_small_100.lamb_in1k
        encoder_lr: 3.0e-4
        decoder: segformer
        decoder_args: {decoder_segmentation_channels: 32}
        dropout: 0.05
        drop_path: 0.05
    transformer:
      class_path: semiseg.networks.LightViT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        frozen: true
        cache_gb: 8
        dropout: 0.05
    lr: 5.0e-3
    lr_warmup: 0.03
    ema_decay: 0.95
    labeled_loss: {balance: 0.3, dice: 1.0}
    threshold: 0.7
    # In so few steps, two unlabelled crops at full weight drown the labels.
    unlabeled_weight: 0.2
    cnn_weight: 0.3
    cnn_ramp: 0.5
    stages: 4
    warmup: 0.3
data:
  working_size: 416
  batch_size: 4
  unlabeled_batch_size: 2
  crop_size: 168
  scale_range: [0.75, 1.33]
trainer:
  max_steps: 500
  val_check_interval: 0.2
