"""The one way from an input to its rows: read, preprocess, check, run the network, decide."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Lock

from retifuse.datasets.dataset import Case
from retifuse.errors import RejectedImageError, RetifuseError, UnreadableImageError
from retifuse.files import StrPath
from retifuse.images.composite import is_photograph
from retifuse.images.reader import Source, read_identity, read_scans
from retifuse.images.scan import Modality, Pixels, Scan
from retifuse.inference.postprocessing import needs_network, postprocess
from retifuse.inference.predictions import Prediction, columns_for
from retifuse.inference.volumes import summarise_volume
from retifuse.models.classifier import Classifier
from retifuse.models.folder import find_model_folder, read_manifest
from retifuse.models.input_check import Verdict
from retifuse.parallel import map_in_order


@dataclass
class _Picture:
    row: Prediction
    verdict: Verdict | None = None
    pixels: Pixels | None = None  # None where the row is final


@dataclass
class _Series:
    pictures: list[_Picture]
    model: Classifier | None = None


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
        self.columns = columns_for(*self.tasks.values())
        self._decode_side = max(one.preprocessing.decode_side for one in manifests)

    def model_for(self, scan: Scan) -> Classifier:
        return self._model(modality_of(scan) if len(self.folders) > 1 else next(iter(self.folders)))

    def models(self) -> list[Classifier]:
        return [self._model(modality) for modality in self.folders]

    def predict_cases(self, inputs: Iterable[tuple[Case, Source]]) -> Iterator[list[Prediction]]:
        """The rows of one input after another, as they are ready."""
        waiting: list[list[_Series]] = []
        for file in map_in_order(lambda pair: self._read_and_prepare(*pair), inputs):
            waiting.append(file)
            size = max((one.runtime.batch_size for one in list(self._loaded.values())), default=1)
            if sum(len(one.pictures) for file in waiting for one in file) >= size:
                yield from _complete(waiting)
                waiting = []
        yield from _complete(waiting)

    def predict_scans(self, case: Case, scans: list[Scan]) -> list[Prediction]:
        """The rows of a file that is decoded already."""
        return next(_complete([self._prepare(case, scans)]))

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

    def _read_and_prepare(self, case: Case, source: Source) -> list[_Series]:
        try:
            scans = self.read(source)
        except UnreadableImageError as error:
            case = case.with_identity(read_identity(source))
            return [_Series([_Picture(Prediction(case=case, status="error", reason=str(error)))])]
        return self._prepare(case, scans)

    def _prepare(self, case: Case, scans: list[Scan]) -> list[_Series]:
        """Frames are numbered through the whole file."""
        is_numbered = sum(len(scan.frames) for scan in scans) > 1
        file, number = [], 1
        for scan in scans:
            row = Prediction(case=case.with_identity(scan))
            if not scan.frames:
                refused = replace(row, status="rejected", reason=scan.refusal, role="other")
                file.append(_Series([_Picture(refused)]))
                continue
            model = self.model_for(scan)
            if model.modality == "oct" and len(scan.frames) > 1:
                row = replace(row, role="slice")
            pictures = []
            for frame in scan.frames:
                own = replace(row.case, frame=number if is_numbered else None)
                pictures.append(_checked(model, replace(row, case=own), frame, scan))
                number += 1
            file.append(_Series(pictures, model))
        return file


def _checked(model: Classifier, row: Prediction, frame: Pixels, scan: Scan) -> _Picture:
    try:
        picture = model.preprocess(frame, scan)
    except RejectedImageError as error:
        verdict = Verdict(str(error))
    else:
        if needs_network(model, verdict := model.verdict(picture)):
            return _Picture(row, verdict, picture.pixels)
    # A grey picture that is no B-scan may as well be a photograph that came out black.
    modality = scan.modality or ("fundus" if model.modality == "fundus" else None)
    return _Picture(replace(postprocess(model, row, verdict, None), modality=modality))


def _complete(files: list[list[_Series]]) -> Iterator[list[Prediction]]:
    everything = [series for file in files for series in file]
    for model in {series.model for series in everything if series.model}:
        own = (one for series in everything if series.model is model for one in series.pictures)
        waiting = [
            (one, one.verdict, one.pixels) for one in own if one.verdict and one.pixels is not None
        ]
        outputs = model.run([pixels for *_, pixels in waiting])
        for (picture, verdict, _), output in zip(waiting, outputs, strict=True):
            picture.row = postprocess(model, picture.row, verdict, output)
    for file in files:
        rows: list[Prediction] = []
        for series in file:
            rows += (slices := [picture.row for picture in series.pictures])
            rows += [summarise_volume(slices)] if slices[0].role == "slice" else []
        yield rows
