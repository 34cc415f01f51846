"""The one way from an input to its rows: read, preprocess, check, run the network, decide."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Lock
from typing import Any

from retifuse.datasets.dataset import Case
from retifuse.errors import RejectedImageError, RetifuseError, UnreadableImageError
from retifuse.files import StrPath
from retifuse.images.composite import is_photograph
from retifuse.images.names import PathIdentity
from retifuse.images.reader import Source, read_identity, read_scans
from retifuse.images.scan import Modality, Pixels, Scan
from retifuse.inference.postprocessing import needs_network, postprocess
from retifuse.inference.predictions import Prediction, columns_for
from retifuse.inference.volumes import summarise_volume
from retifuse.models.classifier import Classifier, Input, Outputs
from retifuse.models.folder import find_model_folder, read_manifest
from retifuse.models.input_check import Verdict
from retifuse.parallel import map_in_order


@dataclass
class Picture:
    """A row, with what it was made from. That is None for a row that no network made."""

    row: Prediction
    model: Classifier | None = None
    verdict: Verdict = field(default_factory=Verdict)
    input: Input | None = None
    outputs: Outputs | None = None
    frame: Pixels | None = None  # as decoded; only `inspect` keeps it


_File = list[list[Picture]]  # by series


def modality_of(scan: Scan) -> Modality:
    """What the file says, else by colour. The model's input check then tests the guess."""
    middle = scan.frames[len(scan.frames) // 2]
    return scan.modality or ("fundus" if is_photograph(middle) else "oct")


class Predictor:
    """Holds one model, or one for each modality. A network is loaded when its first image comes."""

    def __init__(self, models: Sequence[StrPath | Classifier]) -> None:
        self._loaded = {one.modality: one for one in models if isinstance(one, Classifier)}
        self._lock = Lock()
        folders = [m.folder if isinstance(m, Classifier) else find_model_folder(m) for m in models]
        manifests = [read_manifest(folder) for folder in folders]
        self.tasks = {one.preprocessing.modality: one.tasks for one in manifests}
        if len(self.tasks) < len(models):
            raise RetifuseError("Two of these models take one kind of image. Name one for each.")
        self.folders = dict(zip(self.tasks, folders, strict=True))
        self.manifests = dict(zip(self.tasks, manifests, strict=True))
        self.columns = columns_for(*self.tasks.values())
        self._decode_side = max(one.preprocessing.decode_side for one in manifests)

    def model_for(self, scan: Scan) -> Classifier:
        return self._model(modality_of(scan) if len(self.folders) > 1 else next(iter(self.folders)))

    def models(self) -> list[Classifier]:
        return [self._model(modality) for modality in self.folders]

    def predict_cases(self, inputs: Iterable[tuple[Case, Source]]) -> Iterator[list[Prediction]]:
        """The rows of one input after another, as they are ready."""
        return ([picture.row for picture in file] for file in self.pictures(inputs))

    def predict_scans(self, case: Case, scans: list[Scan]) -> list[Prediction]:
        """The rows of a file that is decoded already."""
        return [picture.row for picture in next(_complete([self._prepare(case, scans)]))]

    def pictures(self, inputs: Iterable[tuple[Case, Source]]) -> Iterator[list[Picture]]:
        """As `predict_cases`, with the network's outputs."""
        waiting: list[_File] = []
        for file in map_in_order(lambda pair: self._read_and_prepare(*pair), inputs):
            waiting.append(file)
            if _is_ready(waiting):
                yield from _complete(waiting)
                waiting = []
        yield from _complete(waiting)

    def inspect(self, case: Case, source: Source) -> list[Picture]:
        """The pictures of one input, with their decoded frames too."""
        return next(_complete([self._read_and_prepare(case, source, keep_frames=True)]))

    def read(self, source: Source) -> list[Scan]:
        """Decoded at the very scale at which its model alone would decode it."""
        first, *_ = scans = read_scans(source, min_side=self._decode_side)
        if not first.is_scalable:
            return scans
        side = self.model_for(first).manifest.preprocessing.decode_side
        if side < self._decode_side and min(first.frames[0].shape[:2]) >= 2 * side:
            return read_scans(source, min_side=side)
        return scans

    def _model(self, modality: Modality) -> Classifier:
        with self._lock:
            if modality not in self._loaded:
                self._loaded[modality] = Classifier(self.folders[modality])
            return self._loaded[modality]

    def _read_and_prepare(self, case: Case, source: Source, *, keep_frames: bool = False) -> _File:
        try:
            scans = self.read(source)
        except UnreadableImageError as error:
            row = _new_row(case, read_identity(source))
            return [[Picture(replace(row, status="error", reason=str(error)))]]
        return self._prepare(case, scans, keep_frames=keep_frames)

    def _prepare(self, case: Case, scans: list[Scan], *, keep_frames: bool = False) -> _File:
        """Frames are numbered through the whole file."""
        is_numbered = sum(len(scan.frames) for scan in scans) > 1
        for name in PathIdentity._fields:  # a table's one value cannot hold for series that differ
            if len({getattr(scan, name) for scan in scans} - {""}) > 1:
                unknown: dict[str, Any] = {name: ""}
                case = replace(case, **unknown)
        file, number = [], 1
        for scan in scans:
            row = _new_row(case, scan)
            if not scan.frames:
                refused = replace(row, status="rejected", reason=scan.refusal, role="other")
                file.append([Picture(refused)])
                continue
            model = self.model_for(scan)
            if model.modality == "oct" and len(scan.frames) > 1:
                row = replace(row, role="slice")
            each = map_in_order if len(scan.frames) > 1 else map
            pictures = list(each(partial(_start, model, row, scan), scan.frames))
            for picture, frame in zip(pictures, scan.frames, strict=True):
                numbered = replace(row.case, frame=number if is_numbered else None)
                picture.row = replace(picture.row, case=numbered)
                picture.frame = frame if keep_frames else None
                number += 1
            file.append(pictures)
        return file


def _new_row(case: Case, scan: Scan) -> Prediction:
    return Prediction(
        case=case.with_identity(scan),
        series=scan.series,
        position=scan.position,
        series_length=scan.series_length,
    )


def _start(model: Classifier, row: Prediction, scan: Scan, frame: Pixels) -> Picture:
    """Preprocess and check a frame. A light network runs at once; a heavy one waits for a batch."""
    try:
        picture = model.preprocess(frame, scan)
    except RejectedImageError as error:
        verdict = Verdict(str(error))
    else:
        if needs_network(model, verdict := model.verdict(picture)):
            outputs = model.run([picture.pixels])[0] if model.runtime.is_light else None
            return Picture(row, model, verdict, picture, outputs)
    # A grey picture that is no B-scan may as well be a photograph that came out black.
    modality = scan.modality or ("fundus" if model.modality == "fundus" else None)
    return Picture(replace(postprocess(model, row, verdict, None), modality=modality))


def _is_ready(files: list[_File]) -> bool:
    """Whether no picture waits for its network, or there are enough pictures for a batch."""
    pictures = [picture for file in files for series in file for picture in series]
    sizes = [one.model.runtime.batch_size for one in pictures if one.model and not one.outputs]
    return len(pictures) >= max(sizes, default=0)


def _complete(files: list[_File]) -> Iterator[list[Picture]]:
    everything = [picture for file in files for series in file for picture in series]
    for model in {picture.model for picture in everything if picture.model}:
        accepted = [picture for picture in everything if picture.model is model]
        waiting = (picture.input for picture in accepted if not picture.outputs)
        outputs = iter(model.run([one.pixels for one in waiting if one]))
        for picture in accepted:
            picture.outputs = picture.outputs or next(outputs)
            picture.row = postprocess(model, picture.row, picture.verdict, picture.outputs)
    for file in files:
        pictures = []
        for series in file:
            pictures += series
            if series[0].row.role == "slice":
                pictures.append(Picture(summarise_volume([one.row for one in series])))
        yield pictures
