import csv
import json
import subprocess
import sys

import pytest
from servers import free_port

import retifuse

WATCHED = """
import json, os, sys
import retifuse
from retifuse.training import loop

seen = {"train": [], "val": []}
feed, infer, run = loop.training_batch, loop.infer, loop.Trainer.run

def watched_feed(examples, rows, *rest):
    seen["train"] += rows.tolist()
    return feed(examples, rows, *rest)

def watched_infer(module, inputs, rows, *rest):
    seen["val"] += rows.tolist()
    return infer(module, inputs, rows, *rest)

def watched_run(self):
    history = run(self)
    seen["weights"] = [float(t.double().sum()) for t in self.network.state_dict().values()]
    return history

loop.training_batch, loop.infer, loop.Trainer.run = watched_feed, watched_infer, watched_run
data, recipe, overrides = sys.argv[1:]
retifuse.train(data, "run", recipe=recipe, overrides=json.loads(overrides), device="cpu")
with open(f"seen-{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""


def launch(folder, data, recipe, overrides):
    (folder / "watched.py").write_text(WATCHED)
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    subprocess.check_call([*command, "watched.py", data, recipe, json.dumps(overrides)], cwd=folder)
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (0, 1)]


def history(run):
    with (run / "history.csv").open() as file:
        return [
            float(row[key]) for row in csv.DictReader(file) for key in ("train_loss", "val_loss")
        ]


def test_two_processes_share_the_work_and_learn_what_one_would(dr_data, tiny_recipe, tmp_path):
    overrides = {"preprocessing.modality": "fundus", "training.epochs": 1, "training.flips": []}
    # Both batch norms must see the whole batch, and flattening leaves MobileNet's head unused.
    stream = {"backbone": "mobilenetv3_small_050", "pretrained": False, "pool": "flatten"}
    overrides |= {"streams": [stream], "head.blocks": [[8]], "preprocessing.size": 64}
    overrides |= {"training.batch_size": 7, "training.learning_rate": 1e-5}
    overrides |= {"training.precision": "float32"}
    first, second = launch(tmp_path, dr_data, tiny_recipe, overrides)
    for part, count in (("train", 30), ("val", 15)):
        rows = first[part] + second[part]
        assert len(rows) == len(set(rows)) == count
        assert min(len(first[part]), len(second[part])) >= 0.4 * count
    assert first["weights"] == second["weights"]
    alone = retifuse.train(dr_data, tmp_path / "alone", recipe=tiny_recipe, overrides=overrides)
    assert history(tmp_path / "run") == pytest.approx(history(alone.folder), abs=1e-3)
    assert retifuse.info(tmp_path / "run").calibration.images == 15
