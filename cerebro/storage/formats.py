"""The version that each stored file carries."""

from cerebro.errors import StoreError


def require_format(what: str, found: object, known: int) -> None:
    if found != known:
        raise StoreError(
            f"{what} has format {found}, and this release reads format {known}. Upgrade "
            "cerebro-hopper to open it."
        )
