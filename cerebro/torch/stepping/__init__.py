"""A trial's steps: one batch, the schedules that follow the optimizer, and how many there are."""
