"""Read a party's files, as they were saved, into blocks of doubles."""

from .model import Block, Column, Contents
from .reading import read, until_sure, watched
from .source import Source

__all__ = ["Block", "Column", "Contents", "Source", "read", "until_sure", "watched"]
