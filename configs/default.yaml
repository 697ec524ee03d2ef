# What `fit` uses on a GPU when no config is given: mutual learning of ConvNeXt-T and DINOv2-S, with the
# safeguards of cpu/default. Only the Transformer is kept for use.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.LightCNN
      init_args:
        encoder: convnext_tiny.fb_in22k
        encoder_lr: 2.0e-5
        width: 64
        dropout: 0.1
    transformer:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        encoder_lr: 5.0e-6
        dropout: 0.1
    predictor: transformer
    labeled_loss: {balance: 0.3, dice: 1.0}
    warmup: 0.3
    joint: {temperature: 0.5, damping: 12, dice: 1.0}
    cnn_weight: 0.2
    cnn_ramp: 0.5
    rectify: false
data:
  batch_size: 8
  unlabeled_batch_size: 8
  crop_size: 518
  working_size: 700
trainer:
  max_steps: 10000
  val_check_interval: 0.05
