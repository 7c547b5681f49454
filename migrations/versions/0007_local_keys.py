"""Add the key file and database fingerprint columns that identify the local keys created by `serve`."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    """Add `key_file` and `database_fingerprint` to `api_keys`."""
    op.add_column("api_keys", sa.Column("key_file", sa.Text))
    op.add_column("api_keys", sa.Column("database_fingerprint", sa.Text))
