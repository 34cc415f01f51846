"""Sending reports to a PACS."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import pydicom
from pydicom import uid
from pynetdicom import AE
from pynetdicom.status import code_to_category

from retifuse.errors import RetifuseError

AE_TITLE = "RETIFUSE"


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

    def deliver(self, reports: Iterable[Path]) -> Iterator[Path]:
        """Yields each report that it has taken, and at the end raises if there are others."""
        sender, refusal = AE(AE_TITLE), ""
        sender.connection_timeout = sender.acse_timeout = 10
        syntaxes = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
        sender.add_requested_context(uid.ComprehensiveSRStorage, syntaxes)
        association = sender.associate(self.host, self.port, ae_title=self.title)
        if association.is_rejected:
            raise RetifuseError(
                f"the PACS refuses us; check its title, and that it knows {AE_TITLE}"
            )
        if association.rejected_contexts:
            raise RetifuseError("the PACS takes no Comprehensive SR; allow that class there")
        try:
            for path in reports:
                if not association.is_established:
                    raise RetifuseError("the PACS does not answer; check its host and port")
                status = association.send_c_store(pydicom.dcmread(path)).get("Status")
                if status is not None and code_to_category(status) in ("Success", "Warning"):
                    yield path
                else:
                    refusal = "no answer" if status is None else f"the status 0x{status:04X}"
        finally:
            association.release()
        if refusal:
            raise RetifuseError(f"the PACS met a report with {refusal}; see its log")
