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
from retifuse.serving import views
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import AccessMiddleware, Limits, RequestLimiter
from retifuse.serving.uploads import MAX_FILES, UploadStore

T = TypeVar("T")
PAGE = Path(__file__).with_name("page")
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"description": "The server has a token, and the request lacks it"},
    408: {"description": "The upload has stalled"},
    413: {"description": "The request is too large"},
    503: {"description": "Too many requests are waiting"},
}
_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE, "maxItems": MAX_FILES}


class Row(BaseModel):
    """As a row of `retifuse predict`, with the further columns of the model's tasks."""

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
    limiter = RequestLimiter(limits)
    app.add_middleware(AccessMiddleware, token=token, local=local, limiter=limiter)
    app.mount("/page", StaticFiles(directory=PAGE))
    predictor, one_view_at_a_time = batcher.predictor, asyncio.Semaphore(1)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """`degraded` while uploads are refused, or the DICOM node has `trouble`."""
        dicom = await run_in_threadpool(dicom_state)
        trouble = limiter.trouble or store.trouble
        status = "degraded" if trouble or dicom.get("trouble") else "ok"
        details = {key: value for key, value in (("trouble", trouble), ("dicom", dicom)) if value}
        return {"status": status, "version": retifuse.__version__, **details}

    @app.get("/v1/models")
    def models() -> list[dict[str, Any]]:
        """Each model's classes, in order of urgency, and its card."""
        return [views.describe(model) for model in predictor.models()]

    @app.post("/v1/predict", response_model=list[Row], **_upload_route("files", _FILES))
    async def predict(request: Request, by: Unit = "image", roles: bool = False) -> JSONResponse:
        """A row for each image and each B-scan of a volume. A broken file gets an error row.

        `by` sums them up by eye, patient or visit.
        `roles` adds `role`, which is `slice` on the rows that the next summary stands for.
        """
        columns = [*predictor.columns, *["role"] * roles]
        async with store.receive(request, "files") as uploads:
            with limiter.slot():
                futures = [batcher.submit(name, path) for name, path in uploads]
                results = await asyncio.gather(*map(asyncio.wrap_future, futures))
        rows = sum_up((row for rows in results for row in rows), by)
        return JSONResponse([row.as_row(columns) for row in rows])

    @app.post("/v1/pictures", **_upload_route("file", _FILE))
    async def pictures(request: Request) -> list[str]:
        """Each frame of the file, as a JPEG data URL."""
        return await view(request, views.pictures)

    @app.post("/v1/heatmap", **_upload_route("file", _FILE))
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


def _upload_route(field: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The OpenAPI description of a route that reads its multipart body itself."""
    form = {"type": "object", "properties": {field: schema}, "required": [field]}
    body = {"required": True, "content": {"multipart/form-data": {"schema": form}}}
    return {"responses": _ERROR_RESPONSES, "openapi_extra": {"requestBody": body}}
