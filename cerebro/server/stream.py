"""A search's journal as server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from starlette.concurrency import run_in_threadpool

from cerebro.errors import CerebroError
from cerebro.jobs.reports import as_json
from cerebro.server import views
from cerebro.server.catalogue import Catalogue
from cerebro.storage.journal import Bookmark
from cerebro.storage.search_folder import SearchFolder

_POLL_S = 0.25
_QUIET_POLLS = 60


async def stream(catalogue: Catalogue, name: str, after: int, follow: bool) -> AsyncIterator[str]:
    """The events after number `after`, counted from 1, as the text of server-sent events.

    With `follow`, it goes on until the search has ended, or has been replaced.
    """
    journal, mark = SearchFolder(catalogue.store, name).journal(), Bookmark()
    seen = quiet = 0

    def read() -> tuple[bool, str]:
        nonlocal seen
        with catalogue.look(name) as snapshot:  # first, so that no event before the end is missed
            going = snapshot.status in ("queued", "running", "paused")
        if not journal.holds(mark):
            return False, ""
        new = list(enumerate(journal.read_on(mark), seen + 1))
        seen += len(new)
        lines = (f"id: {n}\ndata: {as_json(views.event(e))}\n\n" for n, e in new if n > after)
        return going, "".join(lines)

    while True:
        try:
            going, text = await run_in_threadpool(read)
        except CerebroError:
            return
        quiet = 0 if text else quiet + 1
        if text or quiet % _QUIET_POLLS == 0:
            yield text or ": waiting\n\n"  # so that proxies keep the connection
        if not (going and follow):
            return
        await asyncio.sleep(_POLL_S)
