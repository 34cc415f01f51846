"""A DICOM storage node. A file's folder is its state, so a kill at any moment loses nothing.

inbox/ holds acknowledged images until their report is in outbox/, which holds reports until the
PACS has them; then they move to reports/. A damaged image moves to failed/.
"""

import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import pydicom
from pydicom import uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.events import Event
from pynetdicom.status import code_to_category

from retifuse.errors import RetifuseError
from retifuse.files import claimed_folder, replacing, sync_folder
from retifuse.images.dicom import MODALITY_OF_CLASS, can_decode
from retifuse.inference.structured_report import ReportWriter
from retifuse.progress import log
from retifuse.serving.desk import Desk

AE_TITLE = "RETIFUSE"
SECONDS_BETWEEN_TRIES = 10
_SUCCESS, _OUT_OF_RESOURCES = 0, 0xA700
_AT_ONCE = 16
_VERIFICATION = "1.2.840.10008.1.1"


class Peer(NamedTuple):
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([ -?A-\[\]-~]{1,16})@(.+):(\d{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise RetifuseError(f"--pacs takes TITLE@HOST:PORT, as PACS@pacs:104, not {text!r}.")
        return cls(match[1], match[2].strip("[]"), int(match[3]))


class DicomNode:
    def __init__(
        self, desk: Desk, folder: Path, *, callers: Sequence[str], pacs: Peer | None
    ) -> None:
        self._desk, self._folder, self._pacs = desk, folder, pacs
        self._inbox, self._outbox = folder / "inbox", folder / "outbox"
        self._reports, self._failed = folder / "reports", folder / "failed"
        self._stopping = threading.Event()
        self._arrived, self._written = threading.Event(), threading.Event()
        logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)  # its messages quote data sets
        self._receiver = AE(AE_TITLE)
        try:
            self._receiver.require_calling_aet = list(callers)
        except ValueError as error:
            raise RetifuseError(f"--dicom-caller takes an AE title: {error}.") from None
        self._receiver.add_supported_context(_VERIFICATION)
        syntaxes = [syntax for syntax in ALL_TRANSFER_SYNTAXES if can_decode(uid.UID(syntax))]
        # Offered a choice, a sender must not be led to compress with loss.
        syntaxes.sort(key=lambda syntax: uid.UID(syntax).is_compressed)
        for sop_class in MODALITY_OF_CLASS:
            self._receiver.add_supported_context(sop_class, syntaxes)

    @contextmanager
    def listening(self, host: str, port: int) -> Iterator[None]:
        for folder in (self._folder, self._inbox, self._outbox, self._reports, self._failed):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with claimed_folder(self._folder):
            handlers: list[evt.EventHandlerType] = [(evt.EVT_C_STORE, self._store)]
            self._receiver.start_server((host, port), block=False, evt_handlers=handlers)
            jobs = ((self._report, self._arrived), (self._forward, self._written))
            threads = [threading.Thread(target=self._repeat, args=job, daemon=True) for job in jobs]
            for thread in threads:
                thread.start()
            try:
                yield
            finally:
                self._receiver.shutdown()
                for signal in (self._stopping, self._arrived, self._written):
                    signal.set()
                for thread in threads:
                    thread.join()

    def _store(self, event: Event) -> int:
        try:
            with replacing(self._inbox / f"{time.time_ns()}-{uuid.uuid4().hex}.dcm") as scratch:
                scratch.write_bytes(event.encoded_dataset())
            sync_folder(self._inbox)
        except OSError as error:
            log.error("An image was refused: %s in %s", error.strerror, self._inbox)
            return _OUT_OF_RESOURCES
        self._arrived.set()
        return _SUCCESS

    def _repeat(self, step: Callable[[], None], woken: threading.Event) -> None:
        while not self._stopping.is_set():
            woken.clear()
            try:
                step()
            except Exception as error:  # a full disk, a lost PACS: the files stay for the next try
                cause = getattr(error, "strerror", None) or type(error).__name__
                log.error("The DICOM node will try again: %s", cause)
            woken.wait(SECONDS_BETWEEN_TRIES)

    def _report(self) -> None:
        writer = ReportWriter(self._desk.predictor, self._outbox if self._pacs else self._reports)
        while not self._stopping.is_set() and (
            paths := sorted(self._inbox.glob("*.dcm"))[:_AT_ONCE]
        ):
            for path, answer in [(path, self._desk.submit("", path)) for path in paths]:
                rows = answer.result()
                try:
                    sync_folder(writer.write(path, rows).parent)
                    problem = "its pixels cannot be read" if rows[0].status == "error" else ""
                except RetifuseError as error:
                    problem = str(error)
                if problem:
                    log.error(
                        "%s is set aside: %s", path.replace(self._failed / path.name), problem
                    )
                else:
                    path.unlink()
                self._written.set()

    def _forward(self) -> None:
        paths = sorted(self._outbox.glob("*.dcm"))
        if not (self._pacs and paths):
            return
        sender = AE(AE_TITLE)
        sender.connection_timeout = sender.acse_timeout = 10
        syntaxes = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
        sender.add_requested_context(uid.ComprehensiveSRStorage, syntaxes)
        association = sender.associate(self._pacs.host, self._pacs.port, ae_title=self._pacs.title)
        sent = 0
        for path in paths:
            if self._stopping.is_set() or not association.is_established:
                break
            status = association.send_c_store(pydicom.dcmread(path)).get("Status")
            if status is not None and code_to_category(status) in ("Success", "Warning"):
                path.replace(self._reports / path.name)
                sent += 1
        association.release()
        if sent < len(paths):
            log.warning("The PACS has not taken %d reports; they wait.", len(paths) - sent)
