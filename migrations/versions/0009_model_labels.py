"""Store a comparison candidate's label with its model, copied from the job's leaderboard."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    """Add `models.label`, and backfill it from the results of `compare` jobs."""
    op.add_column("models", sa.Column("label", sa.Text))
    jobs = sa.table("jobs", sa.column("kind"), sa.column("result", sa.JSON))
    models = sa.table("models", sa.column("id"), sa.column("label"))
    for result in op.get_bind().scalars(sa.select(jobs.c.result).where(jobs.c.kind == "compare")).all():
        for entry in result["leaderboard"] if result else ():
            op.execute(models.update().where(models.c.id == entry["model_id"]).values(label=entry["label"]))
