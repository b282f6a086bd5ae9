"""The `cerebro` command."""
