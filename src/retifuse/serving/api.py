"""The HTTP API, and the page that uses it."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, HTTPException, Query, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ConfigDict

import retifuse
from retifuse.errors import RetifuseError
from retifuse.inference.patients import Unit, sum_up
from retifuse.inference.predictions import Status
from retifuse.serving import views
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import Guard, Limits

T = TypeVar("T")
PAGE = Path(__file__).with_name("page")
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has a token, and the request lacks it"},
    413: {"description": "The request is too large"},
    503: {"description": "Too many requests are waiting"},
}


class Row(BaseModel):
    """As a row of `retifuse predict`, with a `p_<CLASS>` for each class."""

    model_config = ConfigDict(extra="allow")
    file: str
    frame: int | str | None
    patient: str
    eye: str
    status: Status
    label: str | None
    confidence: float | None
    reason: str


def create_app(
    batcher: RequestBatcher,
    *,
    token: str | None,
    local: bool,
    limits: Limits,
    dicom_state: Callable[[], dict[str, Any]] = dict,
) -> FastAPI:
    app = FastAPI(
        title="retifuse",
        version=retifuse.__version__,
        description="Research software, not a medical device.",
        docs_url=None,  # those pages load scripts from outside
        redoc_url=None,
    )
    app.add_middleware(Guard, token=token, local=local, limits=limits)
    app.mount("/page", StaticFiles(directory=PAGE))
    predictor, one_view_at_a_time = batcher.predictor, asyncio.Semaphore(1)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """With a DICOM node, also its queues; `degraded` while it cannot report or deliver."""
        state = await run_in_threadpool(dicom_state)
        status = "degraded" if state.get("trouble") else "ok"
        return {"status": status, "version": retifuse.__version__} | (state and {"dicom": state})

    @app.get("/v1/models")
    def models() -> list[dict[str, Any]]:
        """Each model's classes, in order of urgency, and its card."""
        return [views.describe(model) for model in predictor.models()]

    @app.post("/v1/predict", response_model=list[Row], responses=_ERROR_RESPONSES)
    async def predict(
        files: list[UploadFile], by: Unit = "image", roles: bool = False
    ) -> JSONResponse:
        """A row for each image and each B-scan of a volume. A broken file gets an error row.

        `by` sums them up by eye or by patient.
        `roles` adds `role`, which is `slice` on the rows that the next summary stands for.
        """
        columns = [*predictor.columns, *["role"] * roles]
        async with _on_disk(files) as paths:
            names = [file.filename or f"<image {at}>" for at, file in enumerate(files)]
            answers = await asyncio.gather(
                *map(asyncio.wrap_future, map(batcher.submit, names, paths))
            )
        rows = sum_up((row for rows in answers for row in rows), by)
        return JSONResponse([row.as_row(columns) for row in rows])

    @app.post("/v1/pictures", responses=_ERROR_RESPONSES)
    async def pictures(file: UploadFile) -> list[str]:
        """Each frame of the file, as a JPEG data URL."""
        return await view(file, views.pictures)

    @app.post("/v1/heatmap", responses=_ERROR_RESPONSES)
    async def heatmap(file: UploadFile, label: str, frame: Annotated[int, Query(ge=1)] = 1) -> str:
        """One frame with the evidence for `label` laid over it, as a JPEG data URL."""
        return await view(file, lambda path: views.heatmap(predictor, path, frame, label))

    async def view(file: UploadFile, draw: Callable[[Path], T]) -> T:
        async with one_view_at_a_time, _on_disk([file]) as (path,):
            try:
                return await run_in_threadpool(draw, path)
            except RetifuseError as error:
                raise HTTPException(422, str(error)) from None

    return app


@asynccontextmanager
async def _on_disk(files: Sequence[UploadFile]) -> AsyncIterator[list[Path]]:
    """In a private folder for the time of the request, under names that say nothing."""
    with tempfile.TemporaryDirectory(prefix="retifuse-") as folder:
        paths = [Path(folder, str(at)) for at in range(len(files))]
        try:
            await run_in_threadpool(_copy, files, paths)
        except OSError as error:
            raise HTTPException(503, f"The server cannot take files: {error.strerror}.") from None
        yield paths


def _copy(files: Sequence[UploadFile], paths: Sequence[Path]) -> None:
    for file, path in zip(files, paths, strict=True):
        with path.open("wb") as copy:
            shutil.copyfileobj(file.file, copy)
