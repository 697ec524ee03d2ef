# The student of `distill`: a small CNN that learns a model's labels of the pool, and the true ones.
model:
  class_path: semiseg.lightning_modules.Supervised
  init_args:
    network:
      class_path: semiseg.networks.LightCNN
      init_args: {encoder: mobilenetv3_large_100.ra_in1k, encoder_lr: 1.0e-3}
    lr: 4.0e-3
    lr_warmup: 0.03
    ema_decay: 0.99
    labeled_loss: {balance: 0.3, dice: 1.0}
data:
  working_size: 416
  batch_size: 8
  crop_size: 192
  scale_range: [0.75, 1.5]
trainer:
  max_steps: 6000
  val_check_interval: 0.25
  # On a CPU, this network trains more slowly in bfloat16.
  precision: 32
