"""FastAPI dependencies that provide the shared `Resources` and a per-request database session."""

from collections.abc import Callable, Iterator
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.orm import Session

from app.core.disk_reserve import release_disk_reserve
from app.core.resources import Resources


async def _get_resources(request: Request) -> Resources:
    """Return the application's `Resources`."""
    resources: Resources = request.app.state.resources
    return resources


ResourcesDep = Annotated[Resources, Depends(_get_resources)]


def _open_session(request: Request, resources: ResourcesDep) -> Iterator[Session]:
    """Yield a database session: read-only if `request` is a GET or HEAD, and otherwise writable."""
    database = resources.database
    with database.begin_read() if request.method in ("GET", "HEAD") else database.begin_write() as session:
        yield session


# The "function" scope commits before the response is sent, so a success response implies a commit.
# A route that computes, streams or long-polls opens its own short transactions instead.
SessionDep = Annotated[Session, Depends(_open_session, scope="function")]


async def run_read_transaction[Result](resources: Resources, query: Callable[[Session], Result]) -> Result:
    """Return `query(session)`, run in a read-only transaction on the database of `resources`.

    This takes one thread pool call, whereas a synchronous route with a `SessionDep` takes four.
    """

    def run_query() -> Result:
        """Return the result of `query(session)`, run in a new read-only transaction."""
        with resources.database.begin_read() as session:
            return query(session)

    return await run_in_threadpool(run_query)


def _release_disk_reserve(resources: ResourcesDep) -> Iterator[None]:
    """Free the reserved disk space during the request, so that a deletion can commit on a full disk."""
    with release_disk_reserve(resources.database):
        yield


# The `dependencies` of every route that frees disk space, or is a prerequisite of a deletion.
USES_DISK_RESERVE = [Depends(_release_disk_reserve, scope="function")]
