"""How long the reading station's requests take with many cases, without the network.

python benchmarks/workspace.py FOLDER [CASES]

FOLDER becomes a workspace of made-up cases, which `retifuse serve --workspace FOLDER` can show.
"""

import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import retifuse
from retifuse.datasets.dataset import Case
from retifuse.inference.postprocessing import task_result, with_results
from retifuse.serving.station import downloads, presentation
from retifuse.serving.station.workspace import Filter, Workspace

EXAMPLE = Path(__file__).parents[1] / "examples" / "fundus.jpg"


def fill(workspace, model, count):
    """Two eyes at two visits for each patient. Every third case is reviewed."""
    random, (template,) = np.random.default_rng(0), model.predict(EXAMPLE)
    with tempfile.TemporaryDirectory() as scratch:
        Image.open(EXAMPLE).resize((64, 64)).save(path := Path(scratch, "small.jpg"))
        small = path.read_bytes()
        for number in range(len(workspace.ids(Filter())), count):
            eye, date = ("left", "right")[number % 2], ("20250105", "20260105")[number // 2 % 2]
            patient = str(number // 4)
            case = Case(name=f"{date}/{patient}_{eye}.jpg", patient=patient, eye=eye, date=date)
            results = [
                task_result(
                    task, random.dirichlet([2 if c in task.normal else 0.1 for c in task.classes])
                )
                for task in (result.task for result in template.results.values())
            ]
            path.write_bytes(small + str(number).encode())
            (kept,), _ = workspace.add(path, [with_results(replace(template, case=case), results)])
            if number % 3 == 0:
                workspace.record(kept.id, replace(kept.proposal, reader="Grader 1"), None)


def milliseconds(work, repeats):
    """The medians of the time that passes, and of the processor's."""
    times = []
    for _ in range(repeats):
        start = np.array([time.perf_counter(), time.process_time()])
        work()
        times.append([time.perf_counter(), time.process_time()] - start)
    return [round(1000 * statistics.median(column)) for column in zip(*times, strict=True)]


if __name__ == "__main__":
    model = retifuse.load("fundus")
    workspace = Workspace(Path(sys.argv[1]), [model])
    fill(workspace, model, int(sys.argv[2]) if sys.argv[2:] else 10_000)
    waiting = Filter(reviewed=False)
    requests = {
        "worklist": lambda: presentation.worklist(workspace, waiting, keep=1, page=0),
        "search": lambda: presentation.worklist(workspace, Filter("123 left"), keep=0, page=0),
        "next": lambda: presentation.detail(
            workspace, workspace.case(*workspace.ids(waiting, limit=1)), []
        ),
        "referrals": lambda: downloads.referrals(workspace),
        "results": lambda: downloads.results(workspace),
    }
    print(json.dumps({name: milliseconds(work, 5) for name, work in requests.items()}))
