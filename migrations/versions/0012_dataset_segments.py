"""Add the segments that `append` creates. Existing datasets have none."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    """Create `dataset_segments`, add `datasets.base_columns`, and index `datasets.key`."""
    id_type = sa.Text(collation="C") if op.get_bind().dialect.name == "postgresql" else sa.Text()
    op.create_table(
        "dataset_segments",
        sa.Column("id", id_type, primary_key=True),
        sa.Column("base_key", sa.Text, nullable=False),
        sa.Column("first_row", sa.BigInteger, nullable=False),
        sa.Column("parent_id", id_type),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("source_key", sa.Text, nullable=False),
        sa.Column("rows", sa.BigInteger, nullable=False),
        sa.Column("columns", sa.JSON, nullable=False),
        sa.Column("source", sa.JSON, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.UniqueConstraint("base_key", "first_row"),
    )
    op.add_column("datasets", sa.Column("base_columns", sa.JSON))
    op.create_index("ix_datasets_key_rows", "datasets", ["key", "rows"])
