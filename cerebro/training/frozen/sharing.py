"""All that the trials in one process share."""

from cerebro.storage.search_folder import SearchFolder


class Sharing:
    """One search's frozen weights and kept outputs, in one process."""

    def __init__(self, folder: SearchFolder | None = None) -> None:
        self.folder = folder
