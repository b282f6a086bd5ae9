"""Search spaces: the `hp_*` dimensions, and the tree that holds them."""
