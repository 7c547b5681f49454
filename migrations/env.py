"""The Alembic environment. It runs in the locked transaction that `app.maintenance.migrations` opens."""

from alembic import context

from app.core.database import Base

# The metadata supplies the naming convention, so that constraint names match the declared tables.
context.configure(connection=context.config.attributes["connection"], target_metadata=Base.metadata)
context.run_migrations()
