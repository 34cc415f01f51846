"""The HTTP API, and the page that uses it."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ConfigDict

import retifuse
from retifuse.errors import RetifuseError
from retifuse.inference.aggregation import Unit, sum_up
from retifuse.inference.predictions import Action, Status
from retifuse.inference.series import join_series
from retifuse.serving import views
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import Access, AccessMiddleware, Limits, RequestLimiter
from retifuse.serving.station.routes import create_router
from retifuse.serving.station.workspace import Workspace
from retifuse.serving.uploads import UploadStore, upload_route

T = TypeVar("T")
PAGE = Path(__file__).with_name("page")


class Row(BaseModel):
    """A row of `retifuse predict`. The model's tasks add further columns."""

    model_config = ConfigDict(extra="allow")
    file: str
    frame: int | str | None
    patient: str
    eye: str
    status: Status
    label: str | None
    confidence: float | None
    reason: str
    action: Action | None


def create_app(
    batcher: RequestBatcher,
    store: UploadStore,
    *,
    access: Access,
    limits: Limits,
    workspace: Workspace | None = None,
    dicom_state: Callable[[], dict[str, Any]] = dict,
) -> FastAPI:
    app = FastAPI(
        title="retifuse",
        version=retifuse.__version__,
        description="Research software, not a medical device.",
        docs_url=None,  # those pages load scripts from outside
        redoc_url=None,
    )
    limiter = RequestLimiter(limits)
    app.add_middleware(AccessMiddleware, access=access, limiter=limiter)
    if workspace:
        app.include_router(create_router(workspace, batcher, store, limiter))
        app.mount("/page", StaticFiles(directory=PAGE))
        app.add_route("/", lambda _: FileResponse(PAGE / "index.html"), include_in_schema=False)
    predictor, one_view_at_a_time = batcher.predictor, asyncio.Semaphore(1)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """The status is `degraded` while uploads are refused or the DICOM node has a fault."""
        dicom = await run_in_threadpool(dicom_state)
        trouble = limiter.trouble or store.trouble
        status = "degraded" if trouble or dicom.get("trouble") else "ok"
        details = {key: value for key, value in (("trouble", trouble), ("dicom", dicom)) if value}
        return {"status": status, "version": retifuse.__version__, **details}

    @app.get("/v1/models")
    def models() -> list[dict[str, Any]]:
        """Each model's classes, in order of urgency, and its card."""
        return [views.describe(model) for model in predictor.models()]

    @app.post("/v1/predict", response_model=list[Row], **upload_route("files", many=True))
    async def predict(request: Request, by: Unit = "image", roles: bool = False) -> JSONResponse:
        """A row for each image and each B-scan of a volume. A broken file gets an error row.

        Nothing is stored. `by` gives one row for each eye, patient or visit instead.
        `roles` adds the column `role`, which is `slice` for the B-scans of a volume.
        """
        columns = [*predictor.columns, *["role"] * roles]
        async with store.receive(request, "files") as uploads:
            with limiter.slot():
                futures = [batcher.submit(name, path) for name, path in uploads]
                results = await asyncio.gather(*map(asyncio.wrap_future, futures))
        rows = sum_up((row for _, rows in join_series(enumerate(results)) for row in rows), by)
        return JSONResponse([row.as_row(columns) for row in rows])

    @app.post("/v1/pictures", **upload_route("file"))
    async def pictures(request: Request) -> list[str]:
        """Each frame of the file as a JPEG data URL."""
        return await view(request, views.pictures)

    @app.post("/v1/heatmap", **upload_route("file"))
    async def heatmap(request: Request, label: str, frame: Annotated[int, Query(ge=1)] = 1) -> str:
        """One frame with the evidence for `label` laid over it, as a JPEG data URL."""
        return await view(request, lambda path: views.heatmap(predictor, path, frame, label))

    async def view(request: Request, draw: Callable[[Path], T]) -> T:
        async with store.receive(request, "file") as uploads:
            try:
                with limiter.slot():
                    async with one_view_at_a_time:
                        return await run_in_threadpool(draw, uploads[-1].path)
            except RetifuseError as error:
                raise HTTPException(422, str(error)) from None

    return app
