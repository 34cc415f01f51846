"""Starting and stopping all that `retifuse serve` offers."""

import os
import secrets
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import uvicorn

from retifuse.errors import RetifuseError
from retifuse.files import StrPath
from retifuse.inference.loading import load
from retifuse.progress import log
from retifuse.serving.api import create_app
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import Access, Limits, is_loopback
from retifuse.serving.station.workspace import Workspace, default_folder
from retifuse.serving.uploads import UploadStore

T = TypeVar("T")
TOKEN_VARIABLE = "RETIFUSE_TOKEN"
MIN_TOKEN_LENGTH = 16


def serve(
    *models: StrPath,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    workspace: StrPath | bool = True,
    max_megabytes: int = Limits.request_bytes // 2**20,
    max_waiting: int = Limits.waiting_requests,
    dicom_port: int | None = None,
    dicom_folder: StrPath = "retifuse-dicom",
    dicom_callers: Sequence[str] = (),
    pacs: str | None = None,
) -> None:
    """Serve these models, by default the starters, until the process is interrupted.

    `token` (by default RETIFUSE_TOKEN) protects all of /v1, and is required if other machines can
    reach `host`. Without it, the server makes a token for the stored cases and prints it in
    its address. `workspace` is the folder for the stored cases: True for the user's data directory,
    False to store none. `pacs` is the TITLE@HOST:PORT that receives the DICOM reports.
    """
    token, local = token or os.environ.get(TOKEN_VARIABLE), is_loopback(host)
    if not local and len(token or "") < MIN_TOKEN_LENGTH:
        raise RetifuseError(
            f"Other machines can reach {host or 'this address'}, so the server needs a token. Set "
            f"{TOKEN_VARIABLE} to a secret of at least {MIN_TOKEN_LENGTH} characters."
        )
    if not local and dicom_port and not dicom_callers:
        raise RetifuseError(
            f"Other machines can reach {host}. Name each sender with --dicom-caller TITLE."
        )
    if (pacs or dicom_callers) and not dicom_port:
        raise RetifuseError("--pacs and --dicom-caller belong to the DICOM node. Add --dicom-port.")
    predictor = load(*models).predictor
    loaded = predictor.models()  # now, so that a damaged model stops the start
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(lambda: create_listener(host, port), host, port))
        port = listener.getsockname()[1]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        # A new token at each start, since an open page sends it to the next program on this port.
        access = Access(
            token=token or secrets.token_urlsafe(32), is_api_open=not token, is_loopback=local
        )
        stored = None
        if workspace is not False:
            stored = Workspace(default_folder() if workspace is True else Path(workspace), loaded)
            if not token:
                stack.enter_context(stored.token_file(port, access.token))
                address += f"/#token={access.token}"  # browsers send no fragment to the server
        batcher = RequestBatcher(predictor)
        stack.callback(batcher.close)
        store = UploadStore()
        stack.callback(store.close)
        dicom_state: Callable[[], dict[str, Any]] = dict
        if dicom_port:
            from retifuse.serving.dicom_node import DicomNode  # slow to import
            from retifuse.serving.pacs import AE_TITLE, Peer

            peer = Peer.parse(pacs) if pacs else None
            node = DicomNode(
                batcher, Path(dicom_folder), callers=dicom_callers, pacs=peer, workspace=stored
            )
            _listen(lambda: stack.enter_context(node.listening(host, dicom_port)), host, dicom_port)
            dicom_state, destination = node.state, pacs or Path(dicom_folder, "reports")
            log.info("DICOM: %s on port %d; reports go to %s", AE_TITLE, dicom_port, destination)
        limits = Limits(
            request_bytes=max_megabytes * 2**20,
            waiting_requests=max_waiting,
            open_uploads=max(max_waiting, Limits.open_uploads),
        )
        app = create_app(
            batcher, store, access=access, limits=limits, workspace=stored, dicom_state=dicom_state
        )
        # Not logged: Python shows no such message by default, and a log file may not be private.
        print("Open" if stored else "The API is at", address, file=sys.stderr, flush=True)
        if stored:
            log.info("Images and readings are kept in %s until you delete them.", stored.folder)
        log.info("For research use only. Press Ctrl+C to stop the server.")
        # asyncio accepts a whole backlog at once; the default of 2,048 can use up the descriptors.
        config = uvicorn.Config(app, log_level="warning", access_log=False, backlog=128)
        uvicorn.Server(config).run([listener])


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    # Connections inherit this; asyncio does not set it on a socket made in this way. Without it,
    # the body of a response waits about 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _listen(start: Callable[[], T], host: str, port: int) -> T:
    try:
        return start()
    except (OSError, OverflowError) as error:
        if getattr(error, "filename", None):
            raise
        raise RetifuseError(
            f"Cannot listen on {host}:{port} ({error}). Choose another port."
        ) from error
