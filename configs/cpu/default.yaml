# What `fit` uses without a GPU when no config is given: mutual learning of two light heads, on the
# cached features of ConvNeXt-T and DINOv2-S. Only the Transformer is kept for use.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.LightCNN
      # With BatchNorm, this head fails on images from a source that the labels hardly cover.
      init_args: {encoder: convnext_tiny.fb_in22k, norm: layer, frozen: true, cache_gb: 16}
    transformer:
      class_path: semiseg.networks.GuidedViT
      init_args: {encoder: vit_small_patch14_dinov2.lvd142m, frozen: true, cache_gb: 16}
    predictor: transformer
    lr: 5.0e-3
    lr_warmup: 0.03
    ema_decay: 0.95
    labeled_loss: {balance: 0.3, dice: 1.0}
    cached_features:
      labeled_views: 120
      rare_crops: 0.7
      labeled_dropout: 0.1
      channel_dropout: 0.6
      steps_per_image: 6
    # Pseudo-labels hold a student to what its teacher knows, so it must first know the rare classes.
    warmup: 0.4
    unlabeled_weight: 0.5
    joint: {temperature: 0.5, damping: 12, dice: 1.0}
    # On the labels alone the CNN is much the weaker, so it first learns from the Transformer.
    cnn_weight: 0.2
    cnn_ramp: 0.5
    # On frozen features, prototypes only repeat the classifier.
    rectify: false
data:
  working_size: 588
  batch_size: 6
  unlabeled_batch_size: 4
  crop_size: 168
  scale_range: [0.75, 1.5]
trainer:
  max_steps: 1200
  val_check_interval: 0.25
