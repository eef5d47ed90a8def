"""Reading and appending to a results database. Rows are never changed or deleted."""

import lzma
import sqlite3
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from schedulers.files import write_atomically
from shmoo.results import schema
from shmoo.results.row import Environment, Row
from shmoo.sizes.size import Size
from shmoo.workload import Workload

LOCK_WAIT_SECONDS = 120  # other sweeps hold the lock for milliseconds; a backup may hold it longer
_POLL_SECONDS = 0.05  # SQLite waits in C, where Python's signal handlers do not run
PACKED_SUFFIX = ".xz"
MAX_UNPACKED_BYTES = 1 << 30


class StoreError(ValueError):
    """A results database that cannot be used. It is left as it was."""


class Contents(NamedTuple):
    rows: list[Row]
    sizes: list[Size]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, lzma.LZMAError, EOFError, OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(f"cannot use {path} as a results database: {cause}. It is left as it was") from None


def _execute(connection: sqlite3.Connection, statement: str) -> sqlite3.Cursor:
    """Waits its turn, also where SQLite would give up at once."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            return connection.execute(statement)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)


def _connect(address: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        address, _POLL_SECONDS, uri=True, isolation_level=None, check_same_thread=False
    )
    connection.row_factory = sqlite3.Row
    return connection


@contextmanager
def _snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """For reading, and unmoved by sweeps that write meanwhile."""
    # Only SQLite may open a live database: closing any descriptor drops all of this process's locks on it.
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise sqlite3.DatabaseError("it is not a regular file")
    packed = None
    if path.suffix == PACKED_SUFFIX:
        with lzma.open(path) as file:
            packed = file.read(MAX_UNPACKED_BYTES)
    elif status.st_size == 1:  # which SQLite takes for an empty file
        raise sqlite3.DatabaseError("file is not a database")
    # Not "ro", in which SQLite cannot undo the half-written rows of a sweep that was killed.
    with closing(_connect(":memory:" if packed else f"{path.absolute().as_uri()}?mode=rw")) as connection:
        if packed:
            connection.deserialize(packed)
        connection.execute("BEGIN")
        _execute(connection, "SELECT count(*) FROM sqlite_master")
        yield connection


def read(path: Path) -> Contents:
    with _explained(path):
        with _snapshot(path) as connection:  # sweeps wait for it, so it only fetches
            if not schema.check_format(connection):
                return Contents([], [])
            rows = connection.execute("SELECT * FROM measurements ORDER BY id").fetchall()
            sizes = connection.execute("SELECT n, c, h, w, label, spec FROM sizes ORDER BY rowid").fetchall()
        return Contents(schema.decode_all(rows), list(map(schema.decode_size, sizes)))


def pack(path: Path, output: Path) -> None:
    """A compressed, read-only copy: the form of the recordings that ship."""
    if output.suffix != PACKED_SUFFIX:
        raise ValueError(f"the name of a packed database must end in {PACKED_SUFFIX}, unlike {output}")
    with _explained(path), _snapshot(path) as connection:
        schema.check_format(connection)
        image = bytearray(connection.serialize())
    image[18:20] = b"\x01\x01"  # the header's journal mode: an image in memory cannot have a log
    write_atomically(output, lzma.compress(image, preset=9))


class Store:
    """For any number of threads, processes and hosts. A row is in the file when `add` returns."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        if path.suffix == PACKED_SUFFIX:
            raise StoreError(f"{path} names a packed database, which is read-only: choose another file")
        with _explained(path):
            if path.exists():
                with _snapshot(path) as connection:
                    schema.check_format(connection)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = _connect(path.absolute().as_uri())
            # A write-ahead log needs shared memory, which hosts that share a network file system lack.
            _execute(self._connection, "PRAGMA journal_mode = DELETE")
            _execute(self._connection, "PRAGMA synchronous = NORMAL")
        with self._transaction() as connection:
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                for statement in schema.TABLES:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {schema.FORMAT_VERSION}")
            if "kernel" not in (
                column["name"] for column in connection.execute("PRAGMA table_info(measurements)").fetchall()
            ):
                connection.execute(schema.KERNEL_COLUMN)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _explained(self.path), self._connection:
            _execute(self._connection, "BEGIN IMMEDIATE")
            yield self._connection
            _execute(self._connection, "COMMIT")  # which waits for readers

    def add_sizes(self, sizes: Iterable[Size]) -> None:
        with self._transaction() as connection:
            records = [(*size.shape, size.label, size.typed_spec) for size in sizes]
            connection.executemany("INSERT OR IGNORE INTO sizes VALUES (?, ?, ?, ?, ?, ?)", records)

    def add(self, rows: Sequence[Row], final: bool = False) -> list[Row]:
        """All or none. With `final`, they are marked as timed together. Returns them with their ids."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self._transaction() as connection:
            first = connection.execute("SELECT coalesce(max(id), 0) + 1 FROM measurements").fetchone()[0]
            stored = [
                replace(row, id=first + n, final=first if final else None, measured_at=now)
                for n, row in enumerate(rows)
            ]
            for record in map(schema.encode, stored):
                places = ", ".join(f":{name}" for name in record)
                connection.execute(
                    f"INSERT INTO measurements ({', '.join(record)}) VALUES ({places})", record
                )
        return stored

    def rows(self, environment: Environment, workload: Workload) -> list[Row]:
        with self._lock, _explained(self.path), self._connection as connection:
            connection.execute("BEGIN")
            _execute(connection, "SELECT count(*) FROM sqlite_master")
            records = connection.execute(
                "SELECT * FROM measurements WHERE problem = ? ORDER BY id", [workload.key]
            )
            return [row for row in schema.decode_all(records) if row.environment == environment]

    def close(self) -> None:
        if not self._lock.acquire(timeout=0.2):  # a thread is waiting for another process
            return
        try:
            self._connection.close()
        finally:
            self._lock.release()
