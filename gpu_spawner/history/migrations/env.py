"""Alembic runs this, inside the transaction that `store.open` has begun."""

from alembic import context

from gpu_spawner.history.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
