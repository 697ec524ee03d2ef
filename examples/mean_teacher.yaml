model:
  class_path: examples.mean_teacher.MeanTeacher
  init_args:
    network:
      class_path: semiseg.networks.LightViT
      init_args: {encoder: test_vit, weights: false}
    weight: 2.0
    lr: 4.0e-3
    ema_decay: 0.9
data: {generate: true, batch_size: 4, crop_size: 96}
trainer: {max_steps: 100}
