"""Create the `jobs` table, which is also the queue, and the totals of ended jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Create the tables `jobs`, with indexes for filtered listing, and `job_totals`."""
    op.create_table(
        "jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("dataset_id", sa.Text, nullable=False),
        sa.Column("needed_dataset_id", sa.Text, sa.ForeignKey("datasets.id"), index=True),
        sa.Column("needed_model_id", sa.Text, sa.ForeignKey("models.id"), index=True),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        sa.Column("claims", sa.BigInteger, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("lease_ends_at", sa.Double),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        sa.Column("output_key", sa.Text),
        sa.Column("progress", sa.JSON),
        sa.Column("result", sa.JSON),
        sa.Column("error", sa.JSON),
        sa.Column("trace", sa.JSON),
        sa.Column("plan", sa.Text, nullable=False),
    )
    for columns in (["status"], ["kind"], ["kind", "status"], ["dataset_id"], ["name"]):
        op.create_index(f"ix_jobs_{'_'.join(columns)}_id", "jobs", [*columns, "id"])
    op.create_table(
        "job_totals",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("status", sa.Text, primary_key=True),
        sa.Column("bucket", sa.BigInteger, primary_key=True),
        sa.Column("jobs", sa.BigInteger, nullable=False),
        sa.Column("run_seconds", sa.Double, nullable=False),
        sa.Column("wait_seconds", sa.Double, nullable=False),
    )
