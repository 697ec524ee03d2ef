# An overlay: end the fit in a query of 20 images.
trainer:
  callbacks+:
    - class_path: semiseg.callbacks.Acquisition
      init_args: {strategy: activeft, budget: 20}
