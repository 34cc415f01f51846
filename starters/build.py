"""Rebuilds a starter inside the package: its input check, then its network. Repeat it to resume.

DATA holds kermany, aptos and idrid, CORPUS the other sets that the cards name, and WORK takes the
runs. With --from, only the last stage is run, and goes on from that model.
"""

import argparse
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import fundus_stages
import input_checks
import numpy as np
import oct_stages
from compact import halve

from retifuse.models.folder import (
    GATE_FILE,
    KIND_FILE,
    ONNX_FILE,
    STARTERS_FOLDER,
    WEIGHTS_FILE,
    read_manifest,
    write_manifest,
)
from retifuse.models.provenance import TrainingProvenance, record_path

TRAININGS = {"oct": oct_stages, "fundus": fundus_stages}


def install_input_check(name, data, corpus, work):
    """First, since each training copies it from the starter."""
    built, folder = work / f"{name}-check", STARTERS_FOLDER / name
    if not (built / KIND_FILE).exists():
        built.mkdir(parents=True, exist_ok=True)
        input_checks.build(name, data, corpus, built)
    for file in (GATE_FILE, KIND_FILE):
        shutil.copyfile(built / file, folder / file)
    write_manifest(folder, read_manifest(folder))  # for its checksums


def install(model, name):
    folder = STARTERS_FOLDER / name
    shutil.copytree(model, folder, dirs_exist_ok=True)
    halve(folder / ONNX_FILE, folder / WEIGHTS_FILE)
    manifest = read_manifest(folder)
    changes = {"terms": TRAININGS[name].TERMS, "started_from": ""}
    origin = manifest.provenance.model_copy(update=changes)
    write_manifest(folder, manifest.model_copy(update={"provenance": origin}))
    # With this record, `evaluate` leaves out the starter's own images. It keeps no patient id.
    seen = TrainingProvenance.of(model).all_images()
    replace(seen, patients=np.full(len(seen.patients), "")).save(record_path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TRAININGS)
    for argument in ("data", "corpus", "work"):
        parser.add_argument(argument, type=Path, metavar=argument.upper())
    parser.add_argument("--from", dest="start", metavar="MODEL")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("retifuse").setLevel(logging.INFO)
    folders, run = (options.data, options.corpus, options.work), options.start
    install_input_check(options.name, *folders)
    for stage in TRAININGS[options.name].STAGES[-1 if run else 0 :]:
        run = stage(*folders, run)
    install(run.model, options.name)
