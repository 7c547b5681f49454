"""Record each dataset's uploaded file, and how it was parsed. Existing datasets have none."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    """Add the nullable columns `source_key` and `source` to `datasets`."""
    op.add_column("datasets", sa.Column("source_key", sa.Text))
    op.add_column("datasets", sa.Column("source", sa.JSON))
