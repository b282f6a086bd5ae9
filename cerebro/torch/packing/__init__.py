"""Running a padded batch through a model, and computing none of its padding."""
