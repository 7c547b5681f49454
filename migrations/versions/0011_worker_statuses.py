"""Add the workers' heartbeats, and make Postgres order ids by their bytes."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    """Create `worker_statuses` and, on Postgres, set the collation of every id column to "C"."""
    op.create_table(
        "worker_statuses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("error", sa.Text),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    if op.get_bind().dialect.name != "postgresql":
        return
    # Lists, the queue and "the newest dataset" order by id, but Danish sorts "aa" after "z". Columns that
    # reference an id change too, because a join can use an index only under the index's collation.
    for table, columns in {
        "datasets": ["id"],
        "jobs": ["id", "dataset_id", "needed_dataset_id", "needed_model_id"],
        "models": ["id", "dataset_id", "job_id"],
        "model_contents": ["model_id"],
        "model_scores": ["model_id", "dataset_id"],
        "model_aliases": ["model_id"],
        "api_keys": ["id"],
    }.items():
        for column in columns:
            op.alter_column(table, column, type_=sa.Text(collation="C"))
