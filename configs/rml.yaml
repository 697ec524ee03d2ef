# Robust mutual learning of a ResNet-50 and DINOv2-S, for a GPU.
model:
  class_path: semiseg.lightning_modules.RobustMutualLearning
  init_args:
    cnn:
      class_path: semiseg.networks.Smp
      init_args:
        encoder: resnet50.a1_in1k
        encoder_lr: 1.0e-4
        dropout: 0.1
        drop_path: 0.1
    transformer:
      class_path: semiseg.networks.DPT
      init_args:
        encoder: vit_small_patch14_dinov2.lvd142m
        encoder_lr: 5.0e-6
        dropout: 0.1
        drop_path: 0.1
    # Our safeguards against drift and a weak teacher. paper/rml_* has the published form.
    joint: {temperature: 0.5, damping: 12, dice: 1.0}
    cnn_weight: 0.2
    cnn_ramp: 0.5
    temperature: 0.5
    labeled_loss: {balance: 0.3, dice: 1.0}
data:
  batch_size: 4
  unlabeled_batch_size: 8
  crop_size: 518
  working_size: 700
trainer:
  max_steps: 10000
  val_check_interval: 0.05
