"""The baseline for the list benchmarks: Fitwell's tables served with the ORM and a response model.

It follows the structure of FastAPI's tutorial.
"""

import sys
from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict
from sqlalchemy import create_engine, select
from sqlalchemy.orm import Session

from app.jobs.tables import Job
from app.models.tables import Model


class _Row(BaseModel):
    """The response fields common to jobs and models."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str | None
    kind: str
    dataset_id: str | None
    created_at: datetime


class JobRow(_Row):
    """One item of the job list."""

    status: str
    attempt: int
    progress: dict | None
    result: dict | None
    error: dict | None
    started_at: datetime | None
    ended_at: datetime | None


class ModelRow(_Row):
    """One item of the model list."""

    version: int | None
    target: str
    job_id: str | None
    metrics: dict[str, float]


def serve_lists(url, port):
    """Serve the job and model lists from the database at `url`, on the loopback `port`."""
    import uvicorn
    from fastapi import Depends, FastAPI

    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    api = FastAPI(telemetry={"auto_configure": False})

    def open_session():
        """Yield a database session for one request."""
        with Session(engine) as session:
            yield session

    def add_list_route(table, row_type):
        """Register a cursor-paginated route that returns the rows of `table` as `row_type`."""

        @api.get(f"/api/v1/{table.__tablename__}")
        def get_page(
            session: Annotated[Session, Depends(open_session)], limit: int, cursor: str
        ) -> list[row_type]:
            """Return up to `limit` rows with an id below `cursor`, in descending id order."""
            query = select(table).where(table.id < cursor).order_by(table.id.desc())
            return session.scalars(query.limit(limit)).all()

    add_list_route(Job, JobRow)
    add_list_route(Model, ModelRow)
    uvicorn.run(api, host="127.0.0.1", port=int(port), log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    serve_lists(*sys.argv[1:])
