"""Sending reports to a PACS. A report that fails does not delay the others."""

import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import pydicom
from pydicom import uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from retifuse.errors import RetifuseError

AE_TITLE = "RETIFUSE"
RESPONSE_SECONDS = 30


class Peer(NamedTuple):
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([ -?A-\[\]-~]{1,16})@(.+):(\d{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise RetifuseError(
                f"--pacs takes TITLE@HOST:PORT with a title of up to 16 characters, as "
                f"PACS@pacs:104, not {text!r}."
            )
        return cls(match[1], match[2].strip("[]"), int(match[3]))


class _Failure(NamedTuple):
    time: float
    cause: str


class ReportSender:
    """A storage SCU that remembers which reports have failed, and why."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._failures: dict[Path, _Failure] = {}

    @property
    def trouble(self) -> str:
        if not self._failures:
            return ""
        path = min(self._failures)
        return (
            f"{len(self._failures)} of the reports in {path.parent.name}/ cannot be delivered, "
            f"such as {path.name}: {self._failures[path].cause}"
        )

    def due(self, reports: Iterable[Path], retry_seconds: float) -> tuple[list[Path], list[Path]]:
        """The new reports, and the failed ones that are due for a retry, the oldest first."""
        paths = set(reports)
        self._failures = {path: one for path, one in self._failures.items() if path in paths}
        latest = time.monotonic() - retry_seconds
        retries = [path for path, failure in self._failures.items() if failure.time <= latest]
        return sorted(paths - self._failures.keys()), sorted(
            retries, key=self._failures.__getitem__
        )

    def send(self, reports: Iterable[Path]) -> Iterator[Path]:
        """Yields each report that the PACS has stored. Raises if it accepts no association."""
        association = None
        try:
            for path in reports:
                if association is None or not association.is_established:
                    association = self._associate()
                if cause := _store(association, path):
                    self._failures[path] = _Failure(time.monotonic(), cause)
                else:
                    self._failures.pop(path, None)
                    yield path
        finally:
            if association is not None:
                association.release()

    def _associate(self) -> Association:
        scu = AE(AE_TITLE)
        scu.connection_timeout = scu.acse_timeout = 10
        scu.dimse_timeout = RESPONSE_SECONDS
        syntaxes = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
        scu.add_requested_context(uid.ComprehensiveSRStorage, syntaxes)
        try:
            association = scu.associate(self._peer.host, self._peer.port, ae_title=self._peer.title)
        except OSError as error:
            raise RetifuseError(
                f"the PACS cannot be reached ({error.strerror}); check its host and port"
            ) from None
        if association.is_rejected:
            if is_over_limit(association):
                raise RetifuseError("the PACS has too many associations open; see its log")
            raise RetifuseError(
                "the PACS refuses the association; "
                f"check its AE title, and that it allows the sender {AE_TITLE}"
            )
        if association.rejected_contexts:
            raise RetifuseError("the PACS does not accept Comprehensive SR; allow that class there")
        if not association.is_established:
            raise RetifuseError("the PACS does not answer; check its host and port")
        return association


def is_over_limit(association: Association) -> bool:
    """Whether it was rejected for congestion or a local limit (source 3 in PS3.8 table 9-21)."""
    response = association.acceptor.primitive
    return response is not None and response.result_source == 3


def _store(association: Association, path: Path) -> str:
    """Why the PACS did not store this report; empty if it did."""
    try:
        status = association.send_c_store(pydicom.dcmread(path)).get("Status")
    except RuntimeError:  # the association has just ended
        status = None
    except Exception as error:  # pydicom raises every kind of exception on a damaged file
        return f"it is not a readable report ({type(error).__name__}); remove it"
    if status is None:
        association.abort()  # after the peer's abort, `is_established` stays true for a moment
        return "the PACS aborted the association or gave no answer; see its log"
    if code_to_category(status) not in ("Success", "Warning"):
        return f"the PACS refused it with the status 0x{status:04X}; see its log"
    return ""
