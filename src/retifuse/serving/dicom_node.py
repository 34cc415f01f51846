"""A DICOM storage node. A file's folder is its state, so a kill at any moment loses nothing.

inbox/ holds acknowledged images until their report is in outbox/, which holds reports until the
PACS has them; then they move to reports/. A damaged image moves to failed/.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydicom import uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.events import Event

from retifuse.errors import RetifuseError
from retifuse.files import claimed_folder, replacing, sync_folder
from retifuse.images.dicom import MODALITY_OF_CLASS, can_decode
from retifuse.inference.structured_report import ReportWriter
from retifuse.progress import log
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.pacs import AE_TITLE, Peer

RETRY_SECONDS = 10
_SUCCESS, _OUT_OF_RESOURCES = 0, 0xA700
_BATCH_SIZE = 16
_VERIFICATION = "1.2.840.10008.1.1"
# No model takes these, but their eyes must get a report that says so.
_WIDE_FIELD = (
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
)


class DicomNode:
    def __init__(
        self, batcher: RequestBatcher, folder: Path, *, callers: Sequence[str], pacs: Peer | None
    ) -> None:
        self._batcher, self._folder, self._pacs = batcher, folder, pacs
        self._inbox, self._outbox = folder / "inbox", folder / "outbox"
        self._reports, self._failed = folder / "reports", folder / "failed"
        self._stopping, self._troubles = threading.Event(), dict[str, str]()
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
        for sop_class in (*MODALITY_OF_CLASS, *_WIDE_FIELD):
            self._receiver.add_supported_context(sop_class, syntaxes)

    @contextmanager
    def listening(self, host: str, port: int) -> Iterator[None]:
        for folder in (self._folder, self._inbox, self._outbox, self._reports, self._failed):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with claimed_folder(self._folder):
            handlers: list[evt.EventHandlerType] = [
                (evt.EVT_C_STORE, self._store),
                (evt.EVT_REJECTED, _log_stranger),
                (evt.EVT_ACCEPTED, _log_other_objects),
            ]
            self._receiver.start_server((host, port), block=False, evt_handlers=handlers)
            jobs = (
                ("Reporting", self._report, self._arrived),
                ("Delivery", self._forward, self._written),
            )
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
                if waiting := (state := self.state())["inbox"] + state["outbox"]:
                    log.info("%d images and reports wait for the next start", waiting)

    def state(self) -> dict[str, Any]:
        folders = (self._inbox, self._outbox, self._failed)
        counts = {folder.name: len(list(folder.glob("*.dcm"))) for folder in folders}
        return counts | {"trouble": "; ".join(filter(None, list(self._troubles.values())))}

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

    def _repeat(self, job: str, step: Callable[[], None], woken: threading.Event) -> None:
        while not self._stopping.is_set():
            woken.clear()
            trouble = ""
            try:
                step()
            except RetifuseError as error:
                trouble = str(error)
            except Exception as error:  # as on a full disk; the files stay for the next try
                trouble = getattr(error, "strerror", None) or type(error).__name__
            if trouble != self._troubles.get(job, ""):
                news = (
                    f"has stopped, and will be tried again: {trouble}" if trouble else "works again"
                )
                self._troubles[job] = trouble
                log.error("%s %s %s.", time.strftime("%Y-%m-%d %H:%M:%S"), job, news)
            woken.wait(RETRY_SECONDS)

    def _report(self) -> None:
        writer = ReportWriter(
            self._batcher.predictor, self._outbox if self._pacs else self._reports
        )
        while not self._stopping.is_set() and (
            paths := sorted(self._inbox.glob("*.dcm"))[:_BATCH_SIZE]
        ):
            for path, answer in [(path, self._batcher.submit("", path)) for path in paths]:
                rows = answer.result()
                try:
                    sync_folder(writer.write(path, rows).parent)
                    problem = "its pixels cannot be read" if rows[0].status == "error" else ""
                except RetifuseError as error:
                    problem = str(error)
                if problem:
                    log.error("%s is set aside: %s", _move(path, self._failed), problem)
                else:
                    path.unlink()
                self._written.set()

    def _forward(self) -> None:
        paths = sorted(self._outbox.glob("*.dcm"))
        if self._pacs and paths:
            for path in self._pacs.deliver(takewhile(lambda _: not self._stopping.is_set(), paths)):
                _move(path, self._reports)


def _move(path: Path, folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)  # it may have been archived
    return path.replace(folder / path.name)


def _log_stranger(event: Event) -> None:
    caller = event.assoc.requestor
    log.warning("%r at %s was refused; is it a --dicom-caller?", caller.ae_title, caller.address)


def _log_other_objects(event: Event) -> None:
    if not event.assoc.accepted_contexts:
        offered = {uid.UID(str(one.abstract_syntax)).name for one in event.assoc.rejected_contexts}
        log.warning("A sender offered only what is not read: %s.", ", ".join(sorted(offered)[:3]))
