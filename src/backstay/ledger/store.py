"""Opens a state folder's ledger, at this Backstay's version of its schema."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table

from backstay.backends.database import Database, Unusable
from backstay.ledger import intake
from backstay.records.problem import Problem
from backstay.storage.state import StateFolder

_MIGRATIONS = Path(__file__).with_name("migrations")
REVISIONS = sorted(
    int(path.name[1:].partition("_")[0]) for path in _MIGRATIONS.glob("versions/v*.py")
)


def open_ledger(state: StateFolder) -> Database:
    """Make it or migrate it, if need be. Raises Problem."""
    database = Database(state.ledger)
    try:
        database.create()
        with database.reading() as connection:
            revision = _revision(connection)
        if revision not in (None, *map(str, REVISIONS)):
            raise Unusable(
                f"the ledger {state.ledger} has format {revision}, and this Backstay reads up to "
                f"{REVISIONS[-1]}; upgrade Backstay, or choose another folder with --state"
            )
        if revision != str(REVISIONS[-1]):
            with database.writing() as connection:
                _migrate(connection)
    except Problem:
        database.close()
        raise
    return database


@contextlib.contextmanager
def ledger_in(folder: Path) -> Iterator[Database]:
    """For a command: the ledger, level with the journal, whether or not `serve` is running."""
    state = StateFolder(folder)
    if not (state.ledger.exists() or state.journal.is_dir()):
        raise Problem(f"there is no ledger in {folder}; name serve's state folder with --state")
    with contextlib.closing(open_ledger(state)) as database:
        # What a full disk keeps out shows in every report as a gap.
        with contextlib.suppress(Unusable):
            intake.catch_up(database, state.journal)
        yield database


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(select(column("version_num")).select_from(table("alembic_version")))


def _migrate(connection: Connection) -> None:
    from alembic import command, config  # slow to load, and rarely needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, "head")
