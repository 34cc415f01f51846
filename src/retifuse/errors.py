"""Errors that a user can correct. Each message gives the cause and the remedy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class RetifuseError(Exception):
    """The work cannot be done as asked."""


class UnreadableImageError(RetifuseError):
    """A file or array yields no pixels."""


class RejectedImageError(RetifuseError):
    """The file is readable, but holds nothing that a model could classify."""


def cause_of(error: Exception) -> str:
    """Return the message of a library's exception as one short line."""
    return " ".join(str(error).split())[:200] or type(error).__name__


@contextmanager
def readable(path: Path, remedy: str) -> Iterator[None]:
    """Report any parser error inside the block as a damaged file, with the remedy."""
    try:
        yield
    except (RetifuseError, OSError):
        raise
    except Exception as error:  # each parser raises its own exception types
        raise RetifuseError(f"{path} is damaged ({cause_of(error)}). {remedy}") from error


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RetifuseError(
            f"{purpose} needs {str(error.name).partition('.')[0]}, which is not installed. "
            f'Run: {sys.executable} -m pip install "retifuse[{extra}]"'
        ) from error
