"""The application: routes, the dashboard's files, and errors as replies."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

import cerebro
from cerebro.errors import CerebroError, ConfigError, DataError, Untimely
from cerebro.jobs import schema
from cerebro.jobs.terms import explain_for_job
from cerebro.server import bodies
from cerebro.server.admission import Admission
from cerebro.server.catalogue import Catalogue, NotFound
from cerebro.server.guards import Guards
from cerebro.server.job_queue import JobQueue
from cerebro.server.routes import Reply, router
from cerebro.storage.open_store import OpenStore

_DASHBOARD = Path(__file__).with_name("dashboard")
_STATUSES = {NotFound: 404, Untimely: 409, ConfigError: 422, DataError: 422, CerebroError: 503}
_BODIES: dict[str, type[schema.Table]] = {
    "submit_search": schema.Order,
    "add_trial": bodies.NewTrial,
    "clone_trial": bodies.Clone,
    "extend_trial": bodies.Extension,
}


def create_app(store_uri: str, admission: Admission, token: str) -> FastAPI:
    catalogue = Catalogue(OpenStore(store_uri))
    job_queue = JobQueue(catalogue, admission, store_uri)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with job_queue:
            yield

    app = FastAPI(
        title="Cerebro",
        version=cerebro.__version__,
        lifespan=lifespan,
        docs_url=None,  # both of these pages load scripts from other hosts
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.catalogue, app.state.job_queue = catalogue, job_queue
    app.include_router(router)
    app.add_api_route("/", lambda: FileResponse(_DASHBOARD / "index.html"), include_in_schema=False)
    app.mount("/dashboard", StaticFiles(directory=_DASHBOARD))
    app.add_exception_handler(CerebroError, _refusal)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_middleware(Guards, token=token)
    return app


async def _refusal(request: Request, error: Exception) -> Reply:
    """The reply for one of Cerebro's errors."""
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return Reply({"detail": explain_for_job(error)}, status)


async def _invalid(request: Request, error: Any) -> Reply:
    """The reply for a request that fails validation, as one sentence that names the field."""
    faults = error.errors()
    where, *path = faults[0]["loc"]
    if faults[0]["type"] == "json_invalid":
        detail = f"The body is not JSON: {faults[0]['ctx']['error']}, at character {path[0]}."
    elif where == "body" and not path:
        detail = "The body must be a JSON object, sent as application/json."
    else:
        faults = [fault | {"loc": fault["loc"][1:]} for fault in faults if fault["loc"][0] == where]
        detail = schema.explain_faults(
            faults, _BODIES.get(request.scope["route"].name, schema.Table)
        )
    return Reply({"detail": detail}, 422)
