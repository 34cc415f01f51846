import asyncio
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, closing

import httpx
import pytest
from drawing import bscan, save
from fastapi import HTTPException
from servers import free_port, running, wait_for

from retifuse.serving.middleware import Limits, RequestLimiter
from retifuse.serving.uploads import UploadStore

# The usual limit on macOS. Windows has no such limit.
SERVE_WITH_FEW_DESCRIPTORS = """
import runpy, sys
if sys.platform != "win32":
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
runpy.run_module("retifuse", run_name="__main__")
"""


def stalled_upload(port, route="/v1/predict", field="files"):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
        f'Content-Disposition: form-data; name="{field}"; filename="a"\r\n\r\nSmith^Jo'.encode()
    )
    return connection


def test_with_few_descriptors_stalled_uploads_block_nothing_and_a_kill_leaves_none(
    oct_stub, tmp_path
):
    port, temporary = free_port(), tmp_path / "temporary"
    temporary.mkdir()
    scan = save(tmp_path / "a.png", bscan()).read_bytes()
    command = [sys.executable, "-c", SERVE_WITH_FEW_DESCRIPTORS, "serve", "--no-workspace"]
    command += ["--port", port]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with (
        ExitStack() as stack,
        (tmp_path / "log").open("w") as log,
        running([*command, "--model", oct_stub], port, env=environment, stderr=log),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as api,
    ):
        stalled = [stack.enter_context(stalled_upload(port)) for _ in range(127)]
        stalled.append(stack.enter_context(stalled_upload(port, "/v1/pictures", "file")))
        wait_for(lambda: len(list(temporary.glob("*/files/*/0"))) == 128)
        assert api.post("/v1/pictures", files={"file": scan}).status_code == 200
        files = [("files", scan), *999 * [("files", b"junk")]]
        rows = api.post("/v1/predict", files=files).json()
        assert (len(rows), rows[0]["label"]) == (1000, "NORMAL")
        assert all("known format" in row["reason"] for row in rows[1:])
        for connection in stalled[:100]:
            connection.close()
        wait_for(lambda: 0 < len(os.listdir(next(temporary.glob("*/files")))) <= 28)
    wait_for(lambda: not any(temporary.glob("retifuse*")))
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_start_removes_the_uploads_of_dead_servers_only(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(UploadStore()):
        (live,) = tmp_path.glob("*/files")
        dead, other = (tmp_path / name / "files" for name in ("retifuse-uploads-x", "retifuse-x"))
        for folder in (live, dead, other):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "0").write_text("Smith^Jo")
        UploadStore().close()
        assert set(tmp_path.iterdir()) == {live.parent, other.parent}
        assert (live / "0").is_file()
    assert list(tmp_path.iterdir()) == [other.parent]


async def upload(limiter, size, pause, chunks):
    """The status that an upload gets which sends `size` bytes after each pause."""

    async def receive():
        await asyncio.sleep(pause)
        return {"body": bytes(size)}

    limited = limiter.limit_body(receive)
    try:
        for _ in range(chunks):
            await limited()
    except HTTPException as error:
        return error.status_code
    return 200


@pytest.mark.parametrize(("size", "pause"), [(0, 60), (1, 0.02)], ids=["silent", "trickling"])
def test_a_stalled_upload_gets_408(size, pause):
    limiter = RequestLimiter(Limits(stall_seconds=0.1))
    assert asyncio.run(upload(limiter, size, pause, 100)) == 408


def test_of_too_many_uploads_the_slowest_gets_503():
    async def three():
        limiter = RequestLimiter(Limits(open_uploads=2))
        return await asyncio.gather(*(upload(limiter, 9999, pause, 3) for pause in (60, 0, 0)))

    assert asyncio.run(three()) == [503, 200, 200]
