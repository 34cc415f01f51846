"""How long a grader waits for the reading station, in Chromium. It needs an idle machine.

    python benchmarks/workspace.py [CASES...]

It prints JSON lines in milliseconds. The first is for a server that has just started with an empty
workspace: the time from a drop to the answer and its picture. Then there is a line for each size of
workspace (by default 1,000 and 10,000 cases), with the median and the longest time from a key to
the next case or slice on the screen, and the median time of some requests.

The photographs have 12 megapixels, and the volume has 49 B-scans of 768 by 496 pixels.
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import retifuse
from retifuse.datasets.dataset import Case
from retifuse.inference.postprocessing import task_result, with_results
from retifuse.serving.station import workspace as storage

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from device_files import TOMOGRAPHY, dicom, write_dicom  # noqa: E402
from drawing import bscan  # noqa: E402
from servers import free_port, program, serving  # noqa: E402

EXAMPLE = ROOT / "examples" / "fundus.jpg"
PHOTOGRAPHS, SLICES = 8, 49
SECONDS_ON_A_CASE, SECONDS_ON_A_SLICE = 0.7, 0.03  # a very fast grader, and a key that is held
REQUESTS = {
    "worklist": "worklist?reviewed=false",
    "search": "worklist?search=12+left",
    "referrals": "referrals.csv",
}
# `waited` becomes the time from a key or a drop to the frame in which a new picture is drawn.
STOPWATCH = """
let start, latest;
for (const kind of ["keydown", "drop"])
  addEventListener(kind, (event) => ([start, window.waited] = [event.timeStamp, 0]), true);
const draw = CanvasRenderingContext2D.prototype.drawImage;
CanvasRenderingContext2D.prototype.drawImage = function (bitmap, ...place) {
  draw.call(this, bitmap, ...place);
  if (this.canvas.id !== "picture" || bitmap === latest) return;
  latest = bitmap;
  requestAnimationFrame(() => (window.waited ||= performance.now() - start));
};
"""


def jpeg(size):
    stream = io.BytesIO()
    Image.open(EXAMPLE).resize(size).save(stream, "JPEG", quality=92)
    return stream.getvalue()


def fill(folder, model, numbers):
    """Two eyes at two visits for each patient. The most urgent cases have large photographs."""
    random, (template,) = np.random.default_rng(0), model.predict(EXAMPLE)
    small, large, source = jpeg((64, 64)), jpeg((4288, 2848)), folder.with_name("source")
    workspace = storage.Workspace(folder, [model])
    for number in numbers:
        eye, date = ("left", "right")[number % 2], ("20250105", "20260105")[number // 2 % 2]
        patient, is_large = str(number // 4), number < PHOTOGRAPHS
        case = Case(name=f"{date}/{patient}_{eye}.jpg", patient=patient, eye=eye, date=date)
        results = []
        for task in (result.task for result in template.results.values()):
            odds = random.dirichlet([2 if name in task.normal else 0.1 for name in task.classes])
            results.append(task_result(task, np.eye(len(odds))[-1] if is_large else odds))
        source.write_bytes((large if is_large else small) + str(number).encode())
        (stored,), _ = workspace.add(source, [with_results(replace(template, case=case), results)])
        if number % 3 == 0 and not is_large:
            workspace.record(stored.id, replace(stored.proposal, reader="Grader 1"), None)


class Grader:
    def __init__(self, browser, address):
        self.page = browser.new_page(viewport={"width": 1600, "height": 900}, bypass_csp=True)
        self.page.add_init_script(STOPWATCH)
        self.page.goto(address)
        self.page.wait_for_selector("#state-filter button")

    def waited(self):
        return round(self.page.wait_for_function("window.waited").json_value())

    def drop(self, path):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        session = self.page.context.new_cdp_session(self.page)
        for kind in ("dragEnter", "dragOver", "drop"):
            event = {"type": kind, "x": 600, "y": 300, "data": data}
            session.send("Input.dispatchDragEvent", event)
        return self.waited()

    def press(self, key, count, seconds_between):
        self.page.wait_for_selector("#stage[data-state=shown]")
        times = []
        for _ in range(count):
            time.sleep(seconds_between)
            self.page.keyboard.press(key)
            times.append(self.waited())
        return {"median": statistics.median_low(times), "longest": max(times)}


def request_time(api, path):
    times = [api.get(path).raise_for_status().elapsed.total_seconds() for _ in range(3)]
    return round(1000 * statistics.median(times))


def measure(scratch, browser, api, address, sizes):
    (photograph := scratch / "photograph.jpg").write_bytes(jpeg((4288, 2848)))
    frames = np.stack([bscan(seed, size=(768, 496)) for seed in range(SLICES)])
    volume, first = write_dicom(scratch / "volume.dcm", dicom(frames, TOMOGRAPHY)), {}
    for path in (photograph, volume):
        api.post("deletions", json=api.get("cases").json())
        grader = Grader(browser, address)
        first[f"first_{path.stem}"] = grader.drop(path)
        grader.page.close()
    yield first
    (volume_id,), model = api.get("cases").json(), retifuse.load("fundus")
    for before, size in zip([0, *sizes], sizes, strict=False):
        with patch.object(os, "fsync"), patch.object(storage, "_PRAGMAS", "PRAGMA synchronous = 0"):
            fill(scratch / "workspace", model, range(before, size))
        grader = Grader(browser, address)
        line = {"cases": size, "next_case": grader.press("j", PHOTOGRAPHS - 1, SECONDS_ON_A_CASE)}
        grader.page.goto(f"{address.partition('#')[0]}?#{volume_id}")
        grader.page.wait_for_selector("#stage[data-state=shown]")
        grader.page.keyboard.press("Home")
        time.sleep(SECONDS_ON_A_CASE)
        line["next_slice"] = grader.press("ArrowRight", SLICES - 1, SECONDS_ON_A_SLICE)
        grader.page.close()
        yield line | {name: request_time(api, path) for name, path in REQUESTS.items()}


if __name__ == "__main__":
    os.environ.pop("RETIFUSE_TOKEN", None)
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as scratch,
        sync_playwright() as driver,
        serving(port, "--workspace", Path(scratch, "workspace"), stderr=subprocess.DEVNULL),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1/workspace", trust_env=False) as api,
    ):
        api.timeout = 60
        api.get("cases")  # it is answered once the server is ready
        token = Path(scratch, "workspace", f"token-{port}").read_text()
        api.headers["Authorization"] = f"Bearer {token}"
        browser = driver.chromium.launch(executable_path=program("chromium"))
        address = f"http://127.0.0.1:{port}/#token={token}"
        sizes = sorted(map(int, sys.argv[1:])) or [1_000, 10_000]
        for figures in measure(Path(scratch), browser, api, address, sizes):
            print(json.dumps(figures), flush=True)
