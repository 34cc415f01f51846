"""A DICOM storage node. The folder of a file shows its state, so a kill loses nothing.

inbox/ holds acknowledged images until the workspace has them and their report is in outbox/, which
holds reports until the PACS has them; then they move to reports/. A damaged image moves to failed/.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any
from weakref import WeakSet

from pydicom import uid
from pydicom.filereader import read_file_meta_info
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.association import Association
from pynetdicom.events import Event

from retifuse.errors import RetifuseError
from retifuse.files import PARTIAL_SUFFIX, claimed_folder, file_digest, replacing, sync_folder
from retifuse.images.dicom import MODALITY_OF_CLASS, can_decode
from retifuse.inference.predictions import Prediction
from retifuse.inference.series import series_key
from retifuse.inference.structured_report import ReportWriter
from retifuse.progress import log
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.pacs import AE_TITLE, Peer, ReportSender, is_over_limit
from retifuse.serving.series import join_files
from retifuse.serving.station.cases import StoredCase
from retifuse.serving.station.workspace import Workspace

RETRY_SECONDS = 10
MAX_ASSOCIATIONS = 64
# DICOM marks no end of a series. It has ended if no file comes for this long.
SERIES_WAIT_SECONDS = 30
_OPEN_SERIES_WAIT_SECONDS = 300  # while its sender is still connected
_REMEMBERED_SERIES = 100  # after their report, for slices that come late
_SUCCESS, _OUT_OF_RESOURCES = 0, 0xA700
_BATCH_SIZE = 16
_VERIFICATION = "1.2.840.10008.1.1"
# No model grades these images, but each must get a report that says so.
_WIDE_FIELD = (
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
)
_LOSSLESS = (
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.JPEG2000MCLossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
)


@dataclass
class _Series:
    """A DICOM series with one file for each B-scan."""

    rows: dict[str, Prediction] = field(default_factory=dict)  # by the digest of each file
    waiting: dict[Path, str] = field(default_factory=dict)  # the digests of its files in inbox/
    case_ids: set[int] = field(default_factory=set)  # in the workspace
    stored_slices: int = 0  # in the workspace, which also knows those from before a restart
    sender: Association | None = None  # of the latest file; None if that came before a restart
    latest_time: float = 0

    @property
    def has_ended(self) -> bool:
        is_open = self.sender and self.sender.is_established
        wait = _OPEN_SERIES_WAIT_SECONDS if is_open else SERIES_WAIT_SECONDS
        return time.monotonic() - self.latest_time >= wait


class DicomNode:
    def __init__(
        self,
        batcher: RequestBatcher,
        folder: Path,
        *,
        callers: Sequence[str],
        pacs: Peer | None,
        workspace: Workspace | None = None,
    ) -> None:
        self._batcher, self._folder, self._workspace = batcher, folder, workspace
        self._sender = ReportSender(pacs) if pacs else None
        self._inbox, self._outbox = folder / "inbox", folder / "outbox"
        self._reports, self._failed = folder / "reports", folder / "failed"
        self._stopping, self._troubles = threading.Event(), dict[str, str]()
        self._arrived, self._written = threading.Event(), threading.Event()
        self._series: dict[tuple[str, ...], _Series] = {}  # the most recent last
        self._senders: dict[Path, Association] = {}  # of the images that are not yet predicted
        self._refused_senders = WeakSet[Association]()  # an image of theirs could not be stored
        logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)  # its messages quote data sets
        self._receiver = AE(AE_TITLE)
        self._receiver.maximum_associations = MAX_ASSOCIATIONS
        try:
            self._receiver.require_calling_aet = list(callers)
        except ValueError as error:
            raise RetifuseError(f"--dicom-caller takes an AE title: {error}.") from None
        self._receiver.add_supported_context(_VERIFICATION)
        syntaxes = [syntax for syntax in map(uid.UID, ALL_TRANSFER_SYNTAXES) if can_decode(syntax)]
        # The first that a sender offers is accepted: uncompressed, then lossless, then lossy.
        syntaxes.sort(key=lambda syntax: (syntax.is_compressed, syntax not in _LOSSLESS))
        for sop_class in (*MODALITY_OF_CLASS, *_WIDE_FIELD):
            self._receiver.add_supported_context(sop_class, [*syntaxes])

    @contextmanager
    def listening(self, host: str, port: int) -> Iterator[None]:
        for folder in (self._folder, self._inbox, self._outbox, self._reports, self._failed):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with claimed_folder(self._folder):
            for partial in self._folder.glob(f"*/.*.dcm{PARTIAL_SUFFIX}"):  # left by a kill
                partial.unlink()
            handlers: list[evt.EventHandlerType] = [
                (evt.EVT_C_STORE, self._store),
                (evt.EVT_REJECTED, _log_rejection),
                (evt.EVT_ACCEPTED, _log_unsupported_contexts),
            ]
            server = self._receiver.start_server((host, port), block=False, evt_handlers=handlers)
            if server and server.socket:
                server.socket.listen(MAX_ASSOCIATIONS)  # the default backlog is 5
            jobs = (
                ("Reporting", self._report, self._arrived),
                ("Delivery", self._deliver, self._written),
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
        troubles = list(self._troubles.values())
        if counts["failed"]:
            troubles.append(
                f"failed/ holds {counts['failed']} of the images, and the log says why; "
                "repair each and move it to inbox/, or delete it"
            )
        return counts | {"trouble": "; ".join(filter(None, troubles))}

    def _store(self, event: Event) -> int:
        path = self._inbox / f"{time.time_ns()}-{uuid.uuid4().hex}.dcm"
        self._senders[path] = event.assoc
        try:
            with replacing(path) as scratch:
                scratch.write_bytes(event.encoded_dataset())
            sync_folder(self._inbox)
        except OSError as error:
            self._senders.pop(path, None)
            self._refused_senders.add(event.assoc)
            self._set_trouble("Receiving", _describe(error))
            return _OUT_OF_RESOURCES
        self._set_trouble("Receiving", "")
        self._arrived.set()
        return _SUCCESS

    def _repeat(self, job: str, step: Callable[[], None], woken: threading.Event) -> None:
        while not self._stopping.is_set():
            woken.clear()
            try:
                step()
            except Exception as error:  # as on a full disk; the files stay for the next try
                self._set_trouble(job, _describe(error))
            else:
                self._set_trouble(job, "")
            woken.wait(RETRY_SECONDS)

    def _set_trouble(self, job: str, trouble: str) -> None:
        if trouble != self._troubles.get(job, ""):
            self._troubles[job] = trouble
            change = f"fails: {trouble}" if trouble else "works again"
            log.error("%s %s %s.", time.strftime("%Y-%m-%d %H:%M:%S"), job, change)

    def _report(self) -> None:
        folder = self._outbox if self._sender else self._reports
        folder.mkdir(mode=0o700, exist_ok=True)  # it may have been archived
        writer = ReportWriter(self._batcher.predictor, folder)
        while paths := self._new_images()[:_BATCH_SIZE]:
            if self._stopping.is_set():
                return
            for path, future in [(path, self._batcher.submit("", path)) for path in paths]:
                self._accept(writer, path, future.result())
                self._senders.pop(path, None)
        for series in self._series.values():
            if series.waiting and series.has_ended:
                self._report_series(writer, series)
        reported = [key for key, series in self._series.items() if not series.waiting]
        for key in reported[:-_REMEMBERED_SERIES]:
            del self._series[key]

    def _new_images(self) -> list[Path]:
        waiting = {path for series in self._series.values() for path in series.waiting}
        return sorted(set(self._inbox.glob("*.dcm")) - waiting)

    def _accept(self, writer: ReportWriter, path: Path, rows: list[Prediction]) -> None:
        """Stores an image's cases, and reports on it unless it must wait for its series."""
        cases: list[StoredCase] = []
        if self._workspace and os.access(path, os.R_OK) and path.is_file():
            cases, _ = self._workspace.add(path, _named(rows, path), is_complete=False)
        if not (key := series_key(rows)):
            self._finish(path, _write_report(writer, path, rows) or _pixel_problem(rows[0]))
            return
        digest = file_digest(path)
        self._series[key] = series = self._series.pop(key, _Series())
        series.rows[digest], series.waiting[path] = rows[0], digest
        series.sender, series.latest_time = self._senders.get(path), time.monotonic()
        for case in cases:
            series.case_ids.add(case.id)
            series.stored_slices = max(series.stored_slices, len(case.slices))

    def _report_series(self, writer: ReportWriter, series: _Series) -> None:
        sender = series.sender
        is_sent = bool(sender and not sender.is_aborted and sender not in self._refused_senders)
        if self._workspace and is_sent:
            self._workspace.complete_series(series.case_ids)
        paths = {digest: path for path, digest in series.waiting.items() if path.exists()}
        is_complete = is_sent and len(series.rows) >= series.stored_slices
        problems: dict[str, str] = {}
        for rows in join_files(series.rows, is_complete=is_complete):
            if digests := [row.case.path.name for row in rows if row.case.path.name in paths]:
                problems |= dict.fromkeys(digests, _write_report(writer, paths[digests[0]], rows))
        for path, digest in list(series.waiting.items()):
            if path.exists():
                self._finish(path, problems[digest] or _pixel_problem(series.rows[digest]))
            del series.waiting[path]

    def _finish(self, image: Path, problem: str) -> None:
        if problem:
            log.error("An image was moved to %s: %s", _move(image, self._failed), problem)
        else:
            image.unlink()
        self._written.set()

    def _deliver(self) -> None:
        if not self._sender:
            return
        new, retries = self._sender.due(self._outbox.glob("*.dcm"), RETRY_SECONDS)
        # A retry may last until its timeout, so retries stop when a new report is written.
        queue = chain(new, takewhile(lambda _: not self._written.is_set(), retries))
        for path in self._sender.send(takewhile(lambda _: not self._stopping.is_set(), queue)):
            _move(path, self._reports)
        if self._sender.trouble:
            raise RetifuseError(self._sender.trouble)


def _named(rows: Sequence[Prediction], image: Path) -> list[Prediction]:
    """The rows, named by the image's SOP Instance UID, by which the PACS knows it."""
    name = image.stem
    with suppress(Exception):  # pydicom raises every kind of exception on a damaged file
        name = read_file_meta_info(image).MediaStorageSOPInstanceUID
    return [replace(row, case=replace(row.case, name=f"DICOM node/{name}")) for row in rows]


def _write_report(writer: ReportWriter, image: Path, rows: Sequence[Prediction]) -> str:
    """Returns why this image gets no report, or else nothing. Raises if the node's disk fails."""
    try:
        sync_folder(writer.write(image, rows).parent)
    except OSError as error:
        if str(error.filename) != str(image):
            raise
        return f"it cannot be opened ({error.strerror}); check its permissions"
    except Exception as error:  # one image must not block the inbox
        return _describe(error)
    return ""


def _pixel_problem(row: Prediction) -> str:
    return "its pixels cannot be read; export it again" if row.status == "error" else ""


def _describe(error: Exception) -> str:
    """The cause and the remedy. A library's own message might name the patient."""
    if isinstance(error, RetifuseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}; check the free space and the permissions of --dicom-folder"
    return f"an unexpected {type(error).__name__} in retifuse; please report it"


def _move(path: Path, folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)  # it may have been archived
    return path.replace(folder / path.name)


def _log_rejection(event: Event) -> None:
    caller = event.assoc.requestor
    cause = "its AE title was not given with --dicom-caller"
    if is_over_limit(event.assoc):
        cause = f"{MAX_ASSOCIATIONS} associations are open already; let it try again later"
    log.warning("%r at %s was refused: %s.", caller.ae_title, caller.address, cause)


def _log_unsupported_contexts(event: Event) -> None:
    if not event.assoc.accepted_contexts:
        offered = {uid.UID(str(one.abstract_syntax)).name for one in event.assoc.rejected_contexts}
        log.warning(
            "A sender offered no supported image type or compression: %s.",
            ", ".join(sorted(offered)[:3]),
        )
