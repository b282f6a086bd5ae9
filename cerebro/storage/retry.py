"""Riding out a store's passing errors."""

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

from cerebro.errors import Damaged, StoreError

T = TypeVar("T")

BACK_OFF_S = (0.05, 0.2, 0.75, 2.0, 4.0, 8.0)

_FINAL = (PermissionError, IsADirectoryError, NotADirectoryError)
_LASTING = re.compile(
    "ACCESS_DENIED|NO_SUCH_BUCKET|SIGNATURE_DOES_NOT_MATCH|INVALID_ACCESS_KEY_ID"  # S3
    "|AuthenticationFailed|Authorization(Failure|PermissionMismatch)|ContainerNotFound"  # Azure
    r"|Status\((UNAUTHENTICATED|PERMISSION_DENIED|NOT_FOUND.*CreateResumableUpload)"  # Google
)


def with_retries(action: str, attempt: Callable[[], T], needs: str | None = None) -> T:
    """Call `attempt`, which must be safe to repeat, until it raises no OSError.

    If the file that it `needs` does not exist, waiting would not bring it back. The client's error
    is quoted and not chained, since it may show a signed URL.
    """
    pauses = iter(BACK_OFF_S)
    while True:
        try:
            return attempt()
        except OSError as error:
            if needs and isinstance(error, FileNotFoundError):
                raise Damaged(f"{needs} does not exist.") from None
            if (
                isinstance(error, _FINAL)
                or error.errno == errno.EROFS
                or _LASTING.search(str(error))
            ):
                raise StoreError(
                    f"Could not {action}: {error}. Check the store's path and your rights there."
                ) from None
            pause = next(pauses, None)
            if pause is None:
                raise StoreError(
                    f"Could not {action} after {len(BACK_OFF_S) + 1} tries: {error}. "
                    "What was stored before is whole. Mend the store, then run again."
                ) from None
        time.sleep(pause)
