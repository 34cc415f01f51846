"""Temporary files for uploads. Each is deleted when its request has been answered.

The image readers need paths, so each server has a private, locked folder. A child process removes
it when the server ends. If both processes are killed, the next server to start removes it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from filelock import FileLock
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

MAX_FILES = 1000
_PREFIX = "retifuse-uploads-"
# The child process. Its standard input closes when the server ends, even after a kill.
_CLEANER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The request needs the server's token"},
    408: {"description": "The upload has stalled"},
    413: {"description": "The request is too large"},
    503: {"description": "Too many requests are waiting"},
}


class Upload(NamedTuple):
    name: str
    path: Path


class UploadStore:
    def __init__(self) -> None:
        self.trouble = ""  # why the latest upload could not be stored
        self._resources = ExitStack()
        _remove_stale_folders()
        self._folder = self._create_folder()

    def close(self) -> None:
        self._resources.close()

    @asynccontextmanager
    async def receive(self, request: Request, field: str) -> AsyncIterator[list[Upload]]:
        """The files of one multipart field. They are deleted when the block ends."""
        with ExitStack() as stack:
            try:
                if not self._folder.is_dir():  # systems clear old temporary folders
                    self.close()
                    self._folder = self._create_folder()
                folder = Path(tempfile.mkdtemp(dir=self._folder))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                uploads = await _save_files(request, field, folder)
            except OSError as error:
                self.trouble = f"uploads cannot be stored ({error.strerror})"
                self.trouble += "; check the server's temporary folder"
                raise HTTPException(503, f"The server's {self.trouble}.") from None
            self.trouble = ""
            yield uploads

    def _create_folder(self) -> Path:
        root = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._resources.callback(shutil.rmtree, root, ignore_errors=True)
        cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _CLEANER, root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # it must survive a signal to the process group
        )
        self._resources.enter_context(cleaner)
        self._resources.enter_context(_lock(root))
        (root / "files").mkdir()  # last, so that no other server takes a new folder for stale
        return root / "files"


def upload_route(field: str, many: bool = False) -> dict[str, Any]:
    """The OpenAPI description of a route that reads its multipart body itself."""
    file = {"type": "string", "format": "binary"}
    schema = {"type": "array", "items": file, "maxItems": MAX_FILES} if many else file
    form = {"type": "object", "properties": {field: schema}, "required": [field]}
    body = {"required": True, "content": {"multipart/form-data": {"schema": form}}}
    return {"responses": _ERROR_RESPONSES, "openapi_extra": {"requestBody": body}}


def _lock(root: Path) -> FileLock:
    """The system releases this lock when its process ends."""
    return FileLock(root / "lock", timeout=0, thread_local=False)


def _remove_stale_folders() -> None:
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # includes filelock's Timeout, if that server is running
            is_own = sys.platform == "win32" or root.lstat().st_uid == os.getuid()
            if is_own and (root / "files").is_dir():
                with _lock(root):
                    pass  # Windows cannot delete a lock file while it is held
                shutil.rmtree(root, ignore_errors=True)


async def _save_files(request: Request, field: str, folder: Path) -> list[Upload]:
    missing = HTTPException(422, f"Send multipart/form-data with a file in the field `{field}`.")
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        raise missing
    writer = _PartWriter(field, folder)
    with suppress(FormParserError, ClientDisconnect):
        parser = writer.parser(options.get(b"boundary", b""))
        async for chunk in request.stream():
            if chunk:
                await run_in_threadpool(parser.write, chunk)
    if not writer.is_complete:
        raise HTTPException(400, "The multipart body is damaged or cut short. Send it again.")
    if not writer.uploads:
        raise missing
    return writer.uploads


class _PartWriter:
    """Saves the files of one form field. Unlike Starlette's parser, it keeps no file open."""

    def __init__(self, field: str, folder: Path) -> None:
        self.uploads: list[Upload] = []
        self.is_complete = False
        self._field, self._folder = field.encode(), folder
        self._header_name = self._header_value = self._disposition = b""
        self._path: Path | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition, self._path = b"", None
        if options.get(b"name") != self._field:
            return
        if b"filename" not in options:
            raise HTTPException(422, "A part holds text, not a file. Give each file a `filename`.")
        if len(self.uploads) == MAX_FILES:
            raise HTTPException(400, f"A request may hold {MAX_FILES} files. Send fewer at a time.")
        try:
            name = options[b"filename"].decode()
        except UnicodeDecodeError:
            name = options[b"filename"].decode("latin-1")
        self._path = self._folder / str(len(self.uploads))
        self._path.touch()
        self.uploads.append(Upload(name or f"<image {len(self.uploads)}>", self._path))

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._path:
            with self._path.open("ab") as file:
                file.write(data[start:end])

    def _on_end(self) -> None:
        self.is_complete = True
