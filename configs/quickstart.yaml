# Mutual learning of two tiny networks, then one query, on generated scenes. Nothing is downloaded.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.Smp
      init_args:
        encoder: test_resnet
        weights: false
        decoder: fpn
        decoder_args: {decoder_pyramid_channels: 32, decoder_segmentation_channels: 32, decoder_dropout: 0.0}
        dropout: 0.05
        drop_path: 0.1
    transformer:
      class_path: semiseg.networks.LightViT
      init_args: {encoder: test_vit, weights: false, dropout: 0.05, drop_path: 0.1}
    lr: 4.0e-3
    ema_decay: 0.9
    threshold: 0.8
    unlabeled_weight: 0.2
    warmup: 0.3
    labeled_loss: {balance: 0.3}
data:
  generate: true
  batch_size: 4
  crop_size: 96
  scale_range: [0.75, 1.5]
trainer:
  max_steps: 300
  val_check_interval: 0.2
  callbacks:
    - class_path: semiseg.callbacks.Acquisition
      init_args: {budget: 8}
