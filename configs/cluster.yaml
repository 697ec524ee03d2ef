# An overlay for jobs that may be preempted: frequent saves, and logs without progress bars.
checkpoint_minutes: 5
trainer:
  enable_progress_bar: false
