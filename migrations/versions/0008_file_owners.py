"""Record each stored file's owner, replacing `identity`, which a restored copy shared with its original."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    """Drop `identity`, create `instance_token` and `stored_files`, and record the existing files."""
    op.drop_table("identity")
    op.create_table(
        "instance_token",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("token", sa.Text, nullable=False),
        prefixes=["UNLOGGED"] if op.get_bind().dialect.name == "postgresql" else [],
    )
    op.create_table(
        "stored_files",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("owner_id", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )
    # A 0.1.0 database is indistinguishable from its backup. This owner_id matches only an SQLite database
    # whose store is in the same data directory; any other needs `fitwell store claim`.
    op.execute(
        sa.text(
            "INSERT INTO stored_files (key, owner_id, created_at) "
            "SELECT key, 'data-directory', :created_at FROM "
            "(SELECT key FROM datasets UNION SELECT output_key FROM jobs WHERE output_key IS NOT NULL) AS k"
        ).bindparams(created_at=time.time())
    )
