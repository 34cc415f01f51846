"""The same predictor on each worker of a Ray cluster."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, cast

import ray

from retifuse.datasets.dataset import Case
from retifuse.errors import RetifuseError
from retifuse.inference.predictions import Prediction, from_json
from retifuse.inference.predictor import Predictor
from retifuse.inference.sources import Named
from retifuse.parallel import limit_cores

_FILES_PER_TASK = 32
_FILES_PER_ROUND = 200_000  # bounds the driver's memory


class _Worker:
    """Predicts on one core, and on a share of a GPU if every node has one."""

    def __init__(self, models: Sequence[str]) -> None:
        limit_cores(1)
        self._predictor = Predictor(models)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        # Items travel as JSON, because Arrow cannot hold a file name that is not valid Unicode.
        items = map(json.loads, batch["item"])
        files = self._predictor.predict_cases((Case(**case), path) for case, path in items)
        return {"rows": [json.dumps([row.as_json() for row in rows]) for rows in files]}


@contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RetifuseError(
            f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`, "
            "or use --ray local."
        ) from error
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


def gpu_share(nodes: Sequence[Mapping[str, float]]) -> float:
    """Return the share of a GPU for each worker, or 0 if any node has no GPU."""
    shares = [node.get("GPU", 0) / node["CPU"] for node in nodes if node.get("CPU")]
    return int(100 * min([1, *shares])) / 100


def predict_on_cluster(
    predictor: Predictor, sources: Iterable[Named]
) -> Iterator[list[Prediction]]:
    """Yield each file's rows. Workers must see files and models under the same absolute paths."""
    models = [str(folder.resolve()) for folder in predictor.folders.values()]
    items = (json.dumps([case.identity(), os.path.abspath(str(path))]) for case, path in sources)
    nodes = [node["Resources"] for node in cast(Any, ray).nodes() if node["Alive"]]
    workers = max(1, int(sum(node.get("CPU", 0) for node in nodes)))
    while chunk := list(islice(items, _FILES_PER_ROUND)):
        tasks = -(-len(chunk) // _FILES_PER_TASK)
        results = ray.data.from_items(chunk, override_num_blocks=tasks).map_batches(
            _Worker,
            fn_constructor_args=(models,),
            batch_size=None,
            num_cpus=1,
            num_gpus=gpu_share(nodes),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(workers, tasks)),
        )
        for result in results.iter_rows():
            yield [from_json(row, predictor.tasks) for row in json.loads(result["rows"])]
