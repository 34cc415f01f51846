"""Errors that a user can put right. Each message gives the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class RetifuseError(Exception):
    """The work cannot be done as asked."""


class UnreadableImageError(RetifuseError):
    """A file or array yields no pixels."""


class RejectedImageError(RetifuseError):
    """A sound file that holds nothing a model could judge."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside the block into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RetifuseError(
            f"{purpose} needs {str(error.name).partition('.')[0]}, which is not installed. "
            f'In the retifuse folder, run: pip install ".[{extra}]"'
        ) from error
