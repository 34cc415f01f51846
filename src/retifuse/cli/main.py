"""The entry point: messages to standard error, and no traceback for a user's mistake."""

import errno
import io
import logging
import sys
import traceback
import warnings

from retifuse.cli.app import app
from retifuse.cli.display import printable
from retifuse.errors import RetifuseError
from retifuse.progress import log

COULD_NOT_RUN = 2
_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, and repeat the command."),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM), "Check its permissions, and that no other program has it open."
    ),
    errno.EROFS: "Choose a place that can be written to.",
}


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces sys.stderr while it shows, so it is looked up each time.
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # These libraries warn of damaged or oversized files, which the files' rows report already.
    warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\b")
    log.handlers = [_Messages()]
    log.setLevel(logging.INFO)
    try:
        app(prog_name="retifuse")
    except RetifuseError as error:
        log.error("Error: %s", error)
    except OSError as error:
        place = f"{error.filename2 or error.filename}: " if error.filename else ""
        remedy = _REMEDIES.get(error.errno, "Check the path and its drive.")
        log.error("Error: %s%s. %s", place, error.strerror or error, remedy)
    except Exception:
        traceback.print_exc()  # Python would exit with 1, which here means "done, with faults"
    sys.exit(COULD_NOT_RUN)
