from retifuse.datasets.derived_tasks import derive_tasks, task_specs
from retifuse.datasets.headings import Columns
from retifuse.datasets.labels import ClassMap
from retifuse.datasets.loader import load_dataset
from retifuse.presets import DR_GRADES


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"x")


def labelled(data, pairs=None, scale=DR_GRADES, specs=(), classes=(), refer_from=None, **columns):
    """The data set as `train` sees it, without reading an image."""
    columns = Columns(**columns)
    specs = task_specs(specs, columns.labels, classes, refer_from)
    return derive_tasks(load_dataset(data, columns, specs), specs, ClassMap(pairs), scale)
