"""Dividing prepared rows by their classes, groups or times, for `Holdout` and `KFold`."""
