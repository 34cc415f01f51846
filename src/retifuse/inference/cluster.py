"""The same predictor on each worker of a Ray cluster."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ray

from retifuse.errors import RetifuseError
from retifuse.inference.intake import Named
from retifuse.inference.predictions import Prediction, from_json
from retifuse.inference.routing import load
from retifuse.parallel import limit_cores

_FILES_PER_TASK = 32
_FILES_PER_ROUND = 200_000  # bounds the driver's memory


class _Worker:
    """Takes one core, and its share of a GPU where the cluster has some."""

    def __init__(self, models: Sequence[str]) -> None:
        limit_cores(1)
        self._predictor = load(*models)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        # As JSON, since Arrow holds no file name that is not Unicode.
        files = self._predictor.predict_named(map(tuple, map(json.loads, batch["item"])))
        return {"rows": [json.dumps([vars(row) for row in rows]) for rows in files]}


@contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RetifuseError(
            f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`, "
            "or say --ray local."
        ) from error
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


def predict_on_cluster(
    models: Sequence[str], sources: Iterable[Named]
) -> Iterator[list[Prediction]]:
    """Each worker must see the files and the models under the same absolute paths."""
    items = (json.dumps([name, os.path.abspath(name)]) for name, _ in sources)
    resources = ray.cluster_resources()
    workers = max(1, int(resources.get("CPU", 1)))
    while some := list(islice(items, _FILES_PER_ROUND)):
        tasks = -(-len(some) // _FILES_PER_TASK)
        answers = ray.data.from_items(some, override_num_blocks=tasks).map_batches(
            _Worker,
            fn_constructor_args=(models,),
            batch_size=None,
            num_cpus=1,
            num_gpus=int(100 * min(1, resources.get("GPU", 0) / workers)) / 100,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(workers, tasks)),
        )
        for answer in answers.iter_rows():
            yield list(map(from_json, json.loads(answer["rows"])))
