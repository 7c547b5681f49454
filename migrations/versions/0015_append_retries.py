"""Store the hash of each segment's append request, which identifies an idempotent retry."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    """Add `dataset_segments.request_hash`."""
    op.add_column("dataset_segments", sa.Column("request_hash", sa.Text))
