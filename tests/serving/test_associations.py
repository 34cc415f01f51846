import threading
from contextlib import ExitStack, closing, contextmanager

import pytest
from device_files import PHOTO, TOMOGRAPHY, dicom, item, write_dicom
from drawing import bscan
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pynetdicom import AE, evt
from servers import free_port, wait_for

from retifuse.serving import dicom_node, pacs
from retifuse.serving.batcher import RequestBatcher


@pytest.fixture
def start_node(predictor, tmp_path):
    with ExitStack() as stack:

        def start(peer=None, callers=()):
            batcher, port = stack.enter_context(closing(RequestBatcher(predictor))), free_port()
            node = dicom_node.DicomNode(batcher, tmp_path, callers=callers, pacs=peer)
            stack.enter_context(node.listening("127.0.0.1", port))
            return node, port

        yield start


@contextmanager
def associated(port, *offers, title="CAMERA", sop_class=PHOTO):
    scu = AE(title)
    for syntaxes in offers or [uid.ExplicitVRLittleEndian]:
        scu.add_requested_context(sop_class, syntaxes)
    association = scu.associate("127.0.0.1", port)
    try:
        yield association
    finally:
        association.release()


@contextmanager
def mock_pacs(on_store):
    scp, port = AE("PACS"), free_port()
    scp.add_supported_context(uid.ComprehensiveSRStorage)
    scp.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, on_store)])
    try:
        yield pacs.Peer("PACS", "127.0.0.1", port)
    finally:
        scp.shutdown()


def write_report(folder, number):
    report = item(SOPClassUID=uid.ComprehensiveSRStorage, SOPInstanceUID=f"1.{number}")
    report.file_meta = FileMetaDataset()
    report.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return write_dicom(folder / "outbox" / f"{number}.dcm", report)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("abort", "aborted the association"),
        ("disconnect", "aborted the association"),
        ("silence", "gave no answer"),
        ("status", "0xC000"),
        ("file", "not a readable report"),
    ],
)
def test_a_report_that_fails_holds_up_no_other(start_node, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(dicom_node, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(pacs, "RESPONSE_SECONDS", 0.5 if fault == "silence" else 30)
    mended = threading.Event()

    def on_store(event):
        if event.request.AffectedSOPInstanceUID != "1.1" or mended.is_set():
            return 0
        if fault == "abort":
            event.assoc.abort()
        elif fault == "disconnect":
            event.assoc.dul.socket.close()
        elif fault == "silence":
            mended.wait(60)
        return 0xC000

    first, *_ = [write_report(tmp_path, number) for number in (1, 2, 3)]
    if fault == "file":
        first.write_bytes(b"junk")
    with mock_pacs(on_store) as peer:
        node, _ = start_node(peer)
        wait_for(lambda: node.state()["outbox"] == 1 and cause in node.state()["trouble"])
        assert sorted(path.name for path in tmp_path.glob("reports/*")) == ["2.dcm", "3.dcm"]
        assert "1.dcm" in node.state()["trouble"]
        mended.set()
        if fault == "file":
            write_report(tmp_path / "mended", 1).replace(first)
        wait_for(lambda: not any(node.state().values()))


def test_a_failed_report_waits_for_its_retry_and_goes_last(tmp_path):
    failed, new = write_report(tmp_path, 1), write_report(tmp_path, 2)
    with mock_pacs(lambda event: 0xA700) as peer:
        sender = pacs.ReportSender(peer)
        assert list(sender.send([failed])) == []
    assert sender.due([failed, new], 3600) == ([new], [])
    assert sender.due([failed, new], 0) == ([new], [failed])
    assert (sender.due([], 0), sender.trouble) == (([], []), "")


def test_a_failed_image_is_trouble_until_it_is_gone(start_node, tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_node, "SERIES_WAIT_SECONDS", 0)
    (tmp_path / "inbox" / "1.dcm").mkdir(parents=True)  # it cannot be opened
    study = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.3"}
    write_dicom(tmp_path / "inbox" / "2.dcm", dicom(bscan(), TOMOGRAPHY, **study))
    node, _ = start_node()
    wait_for(lambda: not node.state()["inbox"])
    assert len(list(tmp_path.glob("reports/*"))) == 1
    assert "failed/ holds 1" in node.state()["trouble"]
    (tmp_path / "failed" / "1.dcm").rmdir()
    assert node.state()["trouble"] == ""


def test_an_image_that_cannot_be_stored_is_refused_and_is_trouble(start_node, tmp_path):
    node, port = start_node()
    (tmp_path / "inbox").rmdir()
    (tmp_path / "inbox").touch()
    with associated(port, sop_class=TOMOGRAPHY) as association:
        assert association.send_c_store(dicom(bscan(), TOMOGRAPHY)).Status == 0xA700
    assert "--dicom-folder" in node.state()["trouble"]


def test_a_start_removes_files_that_a_kill_left_half_written(start_node, tmp_path):
    partial = write_dicom(tmp_path / "inbox" / ".1.dcm.partial", dicom(bscan(), TOMOGRAPHY))
    start_node()
    assert not partial.exists()


def test_more_than_ten_senders_are_served_at_once(start_node):
    _, port = start_node()
    with ExitStack() as stack:
        associations = [stack.enter_context(associated(port)) for _ in range(12)]
        assert all(association.is_established for association in associations)


def test_the_log_gives_the_true_cause_of_a_refusal(start_node, monkeypatch, caplog):
    monkeypatch.setattr(dicom_node, "MAX_ASSOCIATIONS", 1)
    _, port = start_node(callers=["CAMERA"])
    with associated(port), associated(port) as second:
        assert second.is_rejected
        wait_for(lambda: "associations are open already" in caplog.text)
    assert "--dicom-caller" not in caplog.text


def test_lossless_is_chosen_over_lossy(start_node):
    lossy = [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000]
    lossless = [uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless]
    lossless += [uid.RLELossless, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian]
    _, port = start_node()
    with associated(port, *([*lossy, one] for one in lossless), lossy) as association:
        chosen = [context.transfer_syntax[0] for context in association.accepted_contexts]
    assert chosen == [*lossless, uid.JPEGBaseline8Bit]
