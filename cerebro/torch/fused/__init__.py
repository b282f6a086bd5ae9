"""Training several small models at once, by repeating their recorded steps on stacked memory."""
