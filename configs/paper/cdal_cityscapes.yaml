# CDAL's protocol: from 10% of Cityscapes, 150 more images a round, up to 40%.
#   rounds --config paper/cdal_cityscapes --strategy cdal_cs --budget 150 --rounds 7 --simulate
# The paper trains a DRN; this dilated ResNet and its training settings are ours.
model:
  class_path: semiseg.lightning_modules.Supervised
  init_args:
    network:
      class_path: semiseg.networks.DeepLabV2
      init_args:
        encoder: resnet50.a1_in1k
        encoder_lr: 1.0e-4
    lr: 1.0e-3
    inference: {tile: 2048}
data:
  dataset: cityscapes
  labeled_fraction: 0.1
  batch_size: 8
  crop_size: 688
trainer:
  max_steps: 10000
  callbacks:
    - class_path: semiseg.callbacks.Acquisition
      init_args: {budget: 150, strategy: cdal_cs}
