"""What to read, and what a party states about it."""

import glob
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

from unpooled.protocol.errors import DataError, SettingsError, explain

Split = Literal["rows", "columns", "blocks"]
Format = Literal["csv", "parquet", "arrow", "xlsx", "npy", "libsvm", "ijv", "matrixmarket"]
Type = Literal["scale", "nominal", "ordinal", "text"]
Count = Annotated[int, Field(ge=0, strict=True)]

# Hidden files, Spark's and Excel's markers, and what describes the data rather than holds it.
_NOT_DATA = re.compile(r"^[._]|^~\$|\.(mtd|toml|md|crc)$|^(readme(\.txt)?|thumbs\.db|desktop\.ini)$", re.I)


def name_key(name: str) -> str:
    """Equal for two spellings of one column's name."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def sidecar(path: Path) -> Path:
    """Where SystemDS describes the matrix in `path`."""
    return Path(f"{path}.mtd")


class Source(BaseModel):
    """A shard's files. What is left as None is worked out from each file."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    version: Literal[1] = 1
    path: Path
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
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    sheet: str | None = None
    skip_lines: Count | None = None
    last_line: Count | None = None
    index_base: Literal[0, 1] | None = None

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator is not None and not re.fullmatch(r"(?![\"\n\r0-9A-Za-z])[\x01-\x7f]", separator):
            raise ValueError('must be one ASCII mark, "\\t" for tabs or " " for runs of spaces')
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        import webencodings

        if webencodings.lookup(encoding) is None:
            raise ValueError('must be the name of an encoding, such as "utf-8" or "windows-1252"')
        return encoding

    @model_validator(mode="after")
    def _ranges_fit_split(self) -> Self:
        for key, span in (("rows", self.rows), ("columns", self.columns)):
            if span is None and self.split == "blocks":
                raise ValueError(f"a split in blocks needs {key} = [start, stop] in a TOML file")
            if span is not None and self.split != "blocks":
                raise ValueError(f'{key} is only for split = "blocks"')
            if span is not None and span[0] > span[1]:
                raise ValueError(f"{key} must be [start, stop] with start at most stop")
        return self

    @classmethod
    def at(cls, path: str | Path, split: Split = "rows") -> "Source":
        """The source at a data file, folder, glob or TOML file. A TOML file's own `split` wins."""
        path = Path(os.path.abspath(os.path.expanduser(path)))
        try:
            if path.suffix.lower() != ".toml":
                return cls(path=path, split=split)
            stated = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            if unknown := [key for key in stated if key not in cls.model_fields]:
                known = ", ".join(cls.model_fields)
                raise SettingsError(f"{path.name}: unknown key {unknown[0]!r}; the keys are {known}")
            if isinstance(stated.get("path"), str):
                stated["path"] = os.path.abspath(path.parent / os.path.expanduser(stated["path"]))
            return cls.model_validate({"split": split} | stated)
        except ValidationError as error:
            raise SettingsError(f"{path.name}: {explain(error)}") from None
        except OSError as error:
            raise SettingsError(f"{path.name}: {error.strerror}") from None
        except ValueError as error:
            raise SettingsError(f"{path.name} is not valid TOML in UTF-8: {error}") from None

    @field_serializer("path", when_used="json")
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

    def files(self) -> list[Path]:
        """Every file that the result depends on, as of now."""
        data = self.data_files()
        return data + [sidecar(path) for path in data if os.access(f"{path}.mtd", os.F_OK)]

    def data_files(self) -> list[Path]:
        """The files that hold rows, in the order that they are read: part2 before part10."""
        if os.path.isfile(self.path):
            return [self.path]
        if os.path.isdir(self.path):
            root, pattern = self.path, "**"
        elif os.path.exists(self.path):
            raise DataError(f"{self.path.name} is a pipe or a device; save the data as a file")
        else:
            # A folder that exists is taken literally, even with brackets in its name.
            root = next(parent for parent in self.path.parents if os.path.isdir(parent))
            pattern = str(self.path.relative_to(root))
        found = [
            root / name
            for name in sorted(glob.glob(pattern, root_dir=root, recursive=True), key=_natural_order)
            if not any(map(_NOT_DATA.search, Path(name).parts)) and not os.path.isdir(root / name)
        ]
        if not found:
            raise DataError(
                f"{self.path.name}: no such file, or no data file in it", f"looked at {self.path}"
            )
        return found


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
