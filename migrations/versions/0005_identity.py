"""Create the single-row `identity` table, with a random id for this database."""

import secrets
import time

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    """Create the table `identity`, and insert its single row: a random id and the creation time."""
    table = op.create_table(
        "identity",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    op.bulk_insert(table, [{"id": secrets.token_hex(8), "created_at": time.time()}])
