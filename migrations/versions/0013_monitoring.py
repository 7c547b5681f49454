"""Add models' reference histograms, their traffic counts and their stored evaluations."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

# Ids are ordered by their bytes, and a join needs the collation of `models.id`.
_ID_TYPE = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    """Add `model_contents.reference`, and create `traffic_buckets` and `evaluations`."""
    op.add_column("model_contents", sa.Column("reference", sa.LargeBinary))
    op.create_table(
        "traffic_buckets",
        sa.Column("model_id", _ID_TYPE, sa.ForeignKey("models.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("start_seconds", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("duration_seconds", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("counts", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "evaluations",
        sa.Column("id", _ID_TYPE, primary_key=True),
        sa.Column("model_id", _ID_TYPE, sa.ForeignKey("models.id", ondelete="CASCADE"), nullable=False),
        sa.Column("version", sa.BigInteger),
        sa.Column("dataset_id", _ID_TYPE, nullable=False),
        sa.Column("rows", sa.BigInteger, nullable=False),
        sa.Column("skipped", sa.JSON, nullable=False),
        sa.Column("filter", sa.Text),
        sa.Column("threshold", sa.Double),
        sa.Column("weights", sa.Text),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("warning_totals", sa.JSON, nullable=False),
        sa.Column("drift", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.create_index("ix_evaluations_model_id_id", "evaluations", ["model_id", "id"])
