"""A party's own query over its files: which files it names."""

import glob
import os
from pathlib import Path
from typing import NamedTuple

from unpooled.protocol.errors import DataError, UnpooledError
from unpooled.protocol.syntax import Node, every, parsed, tables

from .source import Source


class PartyQuery(NamedTuple):
    tree: Node
    tables: dict[str, Source]  # by the name that the tree now has for each
    others: list[Path]  # files that it reads with DuckDB's own functions


def party_query(source: Source) -> PartyQuery:
    """A quoted path is that file. Any other table, whatever its name, is the source's `path`."""
    assert source.query and source.folder
    where, found = f"{source.path.name}: query", dict[str, Source]()
    try:
        tree = parsed(source.query, where)
    except UnpooledError as error:  # it may quote a value that the query recodes
        raise DataError(f"{where}: it must be one valid SELECT", str(error)) from None
    # The settings for reading a file hold for each, but those about its layout only for `path`.
    plain = source.model_copy(update={"query": None, "person": None, "leave_out": ()})
    others = plain.model_copy(update=dict.fromkeys(["names", "sheet", "format", "skip_lines", "last_line"]))
    own = set()
    for table in tables(tree):
        name = ".".join(table["qualified_name"]["path"])
        path = Path(os.path.abspath(source.folder / os.path.expanduser(name)))
        in_quotes = source.query.encode()[table.get("query_location", 0)] in b"'\""
        if path.suffix.lower() == ".toml" and path.is_file():
            if (named := Source.at(path, source.split)).query:
                raise DataError(f"{where}: {path.name} has a query of its own")
            named = named.model_copy(update={"person": None})
        elif path == source.path or not (
            glob.has_magic(name) or (in_quotes and path.exists()) or path.suffix
        ):
            own |= {name.lower()} if path != source.path else set()
            named = plain
        else:
            named = others.model_copy(update={"path": path})
        if len(own) > 1 or named.path.suffix.lower() == ".toml":
            raise DataError(
                f"{where}: the table {name!r} is not `path`; name another file in quotes, as 'labs.csv'"
            )
        key = next((key for key, known in found.items() if known == named), f"__table{len(found)}")
        found[key] = named
        table.pop("schema_name", None)
        table |= {"alias": table.get("alias") or Path(name).name.partition(".")[0], "table_name": key}
        table["qualified_name"] = {"path": [key]}
    functions = [node["function"] for node in every(tree) if node.get("type") == "TABLE_FUNCTION"]
    texts = [
        part["literal"]["text"]
        for function in functions
        if function["function_name"].startswith(("read_", "parquet_"))
        for part in every(function["arguments"][0])
        if "text" in part.get("literal", ())
    ]
    return PartyQuery(tree, found, [source.folder / text for text in texts])
