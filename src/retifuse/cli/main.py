"""The entry point: messages to standard error, and no traceback for a user's mistake."""

import io
import logging
import sys
import warnings

from retifuse.cli.app import app
from retifuse.cli.display import printable
from retifuse.errors import RetifuseError
from retifuse.progress import log

COULD_NOT_RUN = 2


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces sys.stderr while it shows, so it is looked up each time.
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # What these say of a damaged or oversized file is in that file's row.
    warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\b")
    log.handlers = [_Messages()]
    log.setLevel(logging.INFO)
    try:
        app(prog_name="retifuse")
    except RetifuseError as error:
        log.error("Error: %s", error)
        sys.exit(COULD_NOT_RUN)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        cause = error.strerror or error
        log.error("Error: %s%s. Check the path, its rights and the free space.", place, cause)
        sys.exit(COULD_NOT_RUN)
