"""Store each model's dataset name, requested spec and excluded segments, and each promotion decision."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    """Add the retraining columns to `models`, `model_contents` and `model_changes`.

    `models.dataset_name` is backfilled where the dataset still exists.
    """
    op.add_column("models", sa.Column("dataset_name", sa.Text))
    op.add_column("model_contents", sa.Column("requested_spec", sa.JSON))
    op.add_column("model_contents", sa.Column("excluded_segment_ids", sa.JSON))
    op.add_column("model_changes", sa.Column("candidate_version", sa.BigInteger))
    op.add_column("model_changes", sa.Column("promotion", sa.JSON))
    op.execute("UPDATE models SET dataset_name = (SELECT name FROM datasets WHERE id = models.dataset_id)")
