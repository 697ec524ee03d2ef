# An overlay: log to Weights & Biases, offline if there is no key.
wandb:
  project: semiseg
