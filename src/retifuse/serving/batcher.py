"""Dynamic batching: requests that wait together share one call of the predictor."""

import logging
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from retifuse.datasets.dataset import Case
from retifuse.inference.predictions import Prediction
from retifuse.inference.predictor import Predictor

log = logging.getLogger("retifuse")
_MAX_BATCH = 64

_Job = tuple[str, Path, Future[list[Prediction]]]


class RequestBatcher:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._run, name="retifuse-batcher", daemon=True)
        self._worker.start()

    def submit(self, name: str, path: Path) -> Future[list[Prediction]]:
        future: Future[list[Prediction]] = Future()
        self._jobs.put((name, path, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)
        self._worker.join()

    def _run(self) -> None:
        while True:
            waiting = [self._jobs.get()]
            while len(waiting) < _MAX_BATCH and not self._jobs.empty():
                waiting.append(self._jobs.get())
            self._predict([job for job in waiting if job and job[2].set_running_or_notify_cancel()])
            if None in waiting:
                return

    def _predict(self, jobs: Sequence[_Job]) -> None:
        try:
            files = self.predictor.predict_cases((Case(name=name), path) for name, path, _ in jobs)
            for (*_, future), rows in zip(jobs, files, strict=True):
                future.set_result(rows)
        except Exception as error:  # one file must fail neither its neighbours nor the server
            if len(jobs) > 1:
                for job in jobs:
                    if not job[2].done():
                        self._predict([job])
                return
            cause = type(error).__name__  # its message might name the patient
            log.error("A file could not be processed (%s)", cause)
            reason = f"the file could not be processed ({cause}); try it with `retifuse predict`"
            jobs[0][2].set_result(
                [Prediction(case=Case(name=jobs[0][0]), status="error", reason=reason)]
            )
