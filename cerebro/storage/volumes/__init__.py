"""The kinds of file system that a store can be on."""
