"""A server with a workspace, in a thread of the test's own process."""

import csv
import io
import threading
from contextlib import ExitStack, closing

import httpx
import numpy as np
import uvicorn
from PIL import Image
from servers import free_port

from retifuse.serving.api import create_app
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import Access, Limits
from retifuse.serving.server import create_listener
from retifuse.serving.station.workspace import Workspace
from retifuse.serving.uploads import UploadStore

TOKEN = "open-sesame"


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


class Station:
    def __init__(self, predictor, folder):
        self.predictor, self.folder, self.port = predictor, folder, free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        options = {"trust_env": False, "verify": False, "timeout": 60}  # plain HTTP needs no CAs
        self.api = httpx.Client(base_url=f"{self.address}/v1/workspace", **options)
        self.start()

    def start(self, token=TOKEN, is_api_open=True, **limits):
        self.link = f"{self.address}/#token={token}"
        self.api.headers["Authorization"] = f"Bearer {token}"
        self._running = stack = ExitStack()
        self.workspace = Workspace(self.folder, self.predictor.models())
        self.batcher = stack.enter_context(closing(RequestBatcher(self.predictor)))
        store = stack.enter_context(closing(UploadStore()))
        options = {
            "access": Access(token=token, is_api_open=is_api_open),
            "limits": Limits(**limits),
        }
        self.app = create_app(self.batcher, store, workspace=self.workspace, **options)
        server = uvicorn.Server(uvicorn.Config(self.app, log_config=None))
        listener = stack.enter_context(create_listener("127.0.0.1", self.port))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)

    def stop(self):
        self._running.close()

    def restart(self, **options):
        self.stop()
        self.start(**options)

    def close(self):
        self.stop()
        self.api.close()

    def add(self, name, content):
        """The id of the file's first case. `content` is pixels, bytes or a path."""
        if not isinstance(content, bytes):
            content = png(content) if isinstance(content, np.ndarray) else content.read_bytes()
        response = self.api.post("/files", files={"files": (name, content)}).raise_for_status()
        return response.json()[0]["cases"][0]["id"]

    def case(self, number):
        return self.api.get(f"/cases/{number}").raise_for_status().json()

    def read(self, number, label, reader="Grader 2", further=(), **fields):
        """Records a reading on the case's first scale, and returns the response."""
        case = self.case(number)
        (main, *others), model = case["scales"][0]["tasks"], case["scales"][0]["model"]
        labels = {main["name"]: label} | {task["name"]: "false" for task in others} | dict(further)
        replaces = case["readings"][-1]["id"] if case["readings"] else None
        body = {"model": model, "labels": labels, "reader": reader, "replaces": replaces} | fields
        return self.api.post(f"/cases/{number}/readings", json=body)

    def worklist(self, **query):
        return self.api.get("/worklist", params=query).raise_for_status().json()

    def table(self, name):
        return parse_csv(self.api.get(f"/{name}.csv").raise_for_status().content)
