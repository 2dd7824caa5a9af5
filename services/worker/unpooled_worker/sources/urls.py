"""A database's address. No error quotes it."""

import re
from typing import Literal
from urllib.parse import unquote

Kind = Literal["postgresql", "sqlite", "duckdb"]
_KINDS: dict[str, Kind] = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "sqlite": "sqlite",
    "duckdb": "duckdb",
}
_URL = re.compile(r"(\w+)(?:\+\w+)?://(.*)")  # SQLAlchemy's +driver is passed over
_PASSWORD = re.compile(r"://[^/\[:]*:.*@|[?&;\s](?:\w*password|pwd)\s*=", re.I)


def split_url(url: str) -> tuple[Kind, str]:
    """The kind of database, and its file or what follows :// for a server."""
    if _PASSWORD.search(unquote(url)):
        raise ValueError(
            "must hold no password; put it in PGPASSWORD or the variable that password_variable names"
        )
    parts = _URL.fullmatch(url)
    kind = _KINDS.get(parts[1].lower()) if parts else None
    if parts and kind == "postgresql":
        return kind, parts[2]
    if parts and kind and re.fullmatch(r"/[^?\0]+", parts[2]):
        return kind, parts[2][1:]
    raise ValueError("must be postgresql://user@host/database, sqlite:///file or duckdb:///file")
