# Robust mutual learning on voc with 1/8 of the labels.
# From the paper: DeepLabv2 with SETR, and the fraction. Every other setting is ours, and untuned.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.DeepLabV2
      init_args:
        encoder: resnet101.tv_in1k
        encoder_lr: 1.0e-3
        dropout: 0.1
        drop_path: 0.1
    transformer:
      class_path: semiseg.networks.SETR
      init_args:
        encoder: vit_base_patch16_384.augreg_in21k_ft_in1k
        encoder_lr: 1.0e-3
        dropout: 0.1
        drop_path: 0.1
    optimizer: sgd
    lr: 1.0e-2
    weight_decay: 1.0e-4
    ema_decay: 0.999
    inference: {tile: 4096}
data:
  dataset: voc
  labeled_fraction: 0.125
  batch_size: 8
  crop_size: 320
trainer:
  max_steps: 40000
  val_check_interval: 2000
