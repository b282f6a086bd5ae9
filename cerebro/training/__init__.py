"""A hop in any framework. It declares `Framework` and `TrialModel`, which each implements."""
