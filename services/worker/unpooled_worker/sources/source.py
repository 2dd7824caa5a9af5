"""What to read, and what a party states about it."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)
lazy import webencodings

from unpooled.protocol.errors import SettingsError, explain

from .urls import split_url

Split = Literal["rows", "columns", "blocks"]
Format = Literal[
    "csv", "parquet", "arrow", "xlsx", "xls", "ods", "npy", "libsvm", "ijv", "matrixmarket",
    "sas7bdat", "xpt", "sav", "dta", "delta",
]  # fmt: skip
Type = Literal["scale", "nominal", "ordinal", "text"]
Count = Annotated[int, Field(ge=0, strict=True)]


def name_key(name: str) -> str:
    """Equal for two spellings of one column's name."""
    return unicodedata.normalize("NFC", name).strip().casefold()


class Source(BaseModel):
    """A shard's files or database. What is left as None is worked out from each file."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    version: Literal[1] = 1
    path: Path  # with only a `url` or a `query`, the TOML file itself
    split: Split = "rows"
    rows: tuple[Count, Count] | None = None
    columns: tuple[Count, Count] | None = None

    names: tuple[str, ...] | None = Field(default=None, min_length=1)
    types: dict[str, Type] = {}
    leave_out: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    column_missing: dict[str, tuple[str, ...]] = {}
    default_missing: bool = True

    format: Format | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    header_rows: Annotated[int, Field(ge=1, le=20, strict=True)] | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    sheet: str | None = None
    skip_lines: Count | None = None
    last_line: Count | None = None
    index_base: Literal[0, 1] | None = None

    url: str | None = Field(None, repr=False)
    password_variable: str | None = None
    refresh_minutes: Annotated[float, Field(ge=0)] | None = None
    query: str | None = None
    folder: Path | None = None  # the TOML file's, in which a `url` or a `query` finds its files
    person: Literal[False] | str | None = None
    letter_case: Literal["merge", "keep"] | None = None
    first_year: Annotated[int, Field(ge=1000, le=9000)] | None = None
    value_labels: bool | None = None

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator is not None and not re.fullmatch(r"(?![\"\n\r0-9A-Za-z])[\x01-\x7f]", separator):
            raise ValueError('must be one ASCII mark, "\\t" for tabs or " " for runs of spaces')
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        if webencodings.lookup(encoding) is None:
            raise ValueError('must be the name of an encoding, such as "utf-8" or "windows-1252"')
        return encoding

    @field_validator("url")
    @classmethod
    def _known_url(cls, url: str | None) -> str | None:
        if url is not None:
            split_url(url)
        return url

    @model_validator(mode="after")
    def _ranges_fit_split(self) -> Self:
        for key, span in (("rows", self.rows), ("columns", self.columns)):
            if span is None and self.split == "blocks":
                raise ValueError(f"a split in blocks needs {key} = [start, stop] in a TOML file")
            if span is not None and self.split != "blocks":
                raise ValueError(f'{key} is only for split = "blocks"')
            if span is not None and span[0] > span[1]:
                raise ValueError(f"{key} must be [start, stop] with start at most stop")
        if self.person and self.split != "rows":
            raise ValueError("person is only for a split by rows")
        if self.url and not self.query:
            raise ValueError('a url needs a query, such as "select * from visits"')
        return self

    @classmethod
    def at(cls, path: str | Path, split: Split = "rows", person: str | None = None) -> Source:
        """The source at a data file, folder, glob or TOML file. A TOML file's `split` and `person` win."""
        path = Path(os.path.abspath(os.path.expanduser(path)))
        try:
            if path.suffix.lower() != ".toml":
                return cls(path=path, split=split, person=person)
            stated = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            known = [key for key in cls.model_fields if key != "folder"]
            if unknown := [key for key in stated if key not in known]:
                raise SettingsError(
                    f"{path.name}: unknown key {unknown[0]!r}; the keys are {', '.join(known)}"
                )
            if "url" in stated and "path" in stated:
                raise SettingsError(f"{path.name}: state either a path or a url")
            if isinstance(stated.get("path"), str):
                stated["path"] = os.path.abspath(path.parent / os.path.expanduser(stated["path"]))
            if "url" in stated or "query" in stated:
                stated = {"path": path, "folder": path.parent} | stated
            return cls.model_validate({"split": split, "person": person} | stated)
        except ValidationError as error:
            raise SettingsError(f"{path.name}: {explain(error)}") from None
        except OSError as error:
            raise SettingsError(f"{path.name}: {error.strerror}") from None
        except ValueError as error:
            raise SettingsError(f"{path.name} is not valid TOML in UTF-8: {error}") from None

    @field_serializer("path", "folder", when_used="json-unless-none")
    def _as_text(self, path: Path) -> str:
        return os.fsencode(path).decode(errors="backslashreplace")

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def row_range(self) -> tuple[int, int] | None:
        return self.rows

    @property
    def column_range(self) -> tuple[int, int] | None:
        return self.columns
