"""The routes of the workspace. Each needs the token, which `AccessMiddleware` checks."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Annotated, TypeVar

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, StringConstraints

from retifuse.errors import RetifuseError
from retifuse.images.discovery import may_be_image, unwanted_paths
from retifuse.serving.batcher import RequestBatcher
from retifuse.serving.middleware import WORKSPACE_PREFIX, RequestLimiter
from retifuse.serving.station import downloads, presentation
from retifuse.serving.station.cases import Reading, StoredCase
from retifuse.serving.station.pictures import Pictures
from retifuse.serving.station.presentation import Json
from retifuse.serving.station.records import NoSuchCaseError
from retifuse.serving.station.workspace import (
    Filter,
    ReadingConflictError,
    Workspace,
    WorkspaceError,
)
from retifuse.serving.uploads import UploadStore, upload_route

T = TypeVar("T")
Number = Annotated[int, Field(ge=0, lt=2**53)]
Wanted = Annotated[Filter, Depends()]
_STATUSES = {NoSuchCaseError: 404, ReadingConflictError: 409, WorkspaceError: 503}


class NewReading(BaseModel):
    model: str = Field(description="The model whose scale the labels use")
    labels: dict[str, str] = Field(description="By task. The main one may be UNGRADABLE")
    reader: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
    refer: bool = Field(default=False, description="Refer for a reason that no task covers")
    note: str = Field(default="", max_length=1000)
    replaces: Number | None = Field(default=None, description="The id of the latest reading")
    version: Number | None = Field(default=None, description="Of the case that the reader saw")


async def _errors_as_responses() -> AsyncIterator[None]:
    try:
        yield
    except RetifuseError as error:
        raise HTTPException(_STATUSES.get(type(error), 422), str(error)) from None


def create_router(  # noqa: C901 (each route counts as a branch)
    workspace: Workspace, batcher: RequestBatcher, store: UploadStore, limiter: RequestLimiter
) -> APIRouter:
    router = APIRouter(
        prefix=WORKSPACE_PREFIX, tags=["workspace"], dependencies=[Depends(_errors_as_responses)]
    )
    pictures = Pictures(workspace, batcher.predictor)
    served = [workspace.scale(model.name) for model in batcher.predictor.models()]
    # A heat map takes long, and must not hold up the pictures.
    picture_slots, layer_slots = asyncio.Semaphore(2), asyncio.Semaphore(1)

    def detail(case: StoredCase) -> Json:
        return presentation.detail(workspace, case, served)

    async def draw(slots: asyncio.Semaphore, request: Request, work: Callable[[], T]) -> T:
        with limiter.slot():
            async with slots:
                if await request.is_disconnected():  # the reader has moved on
                    raise HTTPException(408, "The client has cancelled the request.")
                return await run_in_threadpool(work)

    @router.get("")
    def contents() -> Json:
        """The workspace's folder, size and numbers of cases."""
        counts = workspace.counts()
        return {
            "folder": str(workspace.folder),
            "bytes": workspace.size(),
            "cases": sum(counts.values()),
            "referrals": counts.get(("refer", False), 0) + counts.get(("refer", True), 0),
            "undecided": counts.get(("review", False), 0),
            "labels": {kind: len(rows) for kind, rows in downloads.labels(workspace).items()},
        }

    @router.post("/intake")
    def intake(paths: Annotated[list[str], Body()]) -> Json:
        """The paths that `predict` would skip by their names, and the size limit of an upload."""
        return {"passed_over": unwanted_paths(paths), "max_bytes": limiter.request_bytes}

    @router.post("/files", **upload_route("files", many=True))
    async def add_files(request: Request, more: bool = False) -> list[Json]:
        """Predicts and stores each file. It is `added`, `known` already, or `passed_over`.

        With `more`, further files of a DICOM series may follow. Its case is then not cleared
        until its id is sent to `/complete`.
        """
        outcomes: list[Json] = []
        async with store.receive(request, "files") as uploads:
            with limiter.slot():
                for name, path in uploads:
                    if "/" in name and not may_be_image(path, name):
                        outcomes.append({"name": name, "outcome": "passed_over", "cases": []})
                        continue
                    rows = await asyncio.wrap_future(batcher.submit(name, path))
                    cases, is_new = await run_in_threadpool(
                        workspace.add, path, rows, is_complete=False
                    )
                    outcome = "added" if is_new else "known"
                    outcomes.append({"name": name, "outcome": outcome, "cases": cases})
                return await run_in_threadpool(finish_upload, outcomes, more)

    def finish_upload(outcomes: list[Json], more: bool) -> list[Json]:
        ids = {case.id for one in outcomes for case in one["cases"]}
        if not more:
            workspace.complete_series(ids)
        latest = {case.id: presentation.summary(case) for case in workspace.cases(ids)}
        return [
            one | {"cases": [latest[case.id] for case in one["cases"] if case.id in latest]}
            for one in outcomes
        ]

    @router.post("/complete")
    def complete(ids: Annotated[list[Number], Body()]) -> None:
        """Says that all files of these cases have been sent."""
        workspace.complete_series(ids)

    @router.get("/worklist")
    def worklist(
        wanted: Wanted, keep: Number = 0, page: Annotated[int, Query(ge=0, lt=2**32)] = 0
    ) -> Json:
        """A page of patients, the most urgent first. The case `keep` passes every filter."""
        return presentation.worklist(workspace, wanted, keep=keep, page=page)

    @router.get("/cases")
    def case_ids(wanted: Wanted) -> list[int]:
        """The ids of the matching cases, the most urgent first."""
        return workspace.ids(wanted)

    @router.post("/next")
    def next_case(wanted: Wanted, skipped: Annotated[list[Number], Body()]) -> Json | None:
        """The most urgent case that was not skipped. It is unreviewed, unless `reviewed` is set."""
        wanted = replace(wanted, reviewed=bool(wanted.reviewed))
        found = workspace.cases(workspace.ids(wanted, skipped=skipped, limit=1), with_slices=True)
        return detail(found[0]) if found else None

    @router.post("/deletions")
    def delete(ids: Annotated[list[Number], Body()]) -> Json:
        """Deletes these cases permanently, with their readings and images."""
        count = workspace.delete(ids)
        pictures.forget()
        return {"deleted": count}

    @router.get("/cases/{case}")
    def read_case(case: Number) -> Json:
        return detail(workspace.case(case))

    @router.post("/cases/{case}/readings")
    def record(case: Number, new: NewReading) -> Json:
        """409 if the case has a later reading than `replaces`, or another `version`."""
        fields = new.model_dump(exclude={"model", "replaces", "version"})
        reading = Reading(scale=workspace.scale(new.model), **fields)
        return detail(workspace.record(case, reading, new.replaces, new.version))

    @router.delete("/cases/{case}/readings/{reading}")
    def undo(case: Number, reading: Number) -> Json:
        return detail(workspace.undo(case, reading))

    @router.get("/cases/{case}/frames/{index}/picture")
    async def picture(
        request: Request, case: Number, index: Number, full: bool = False
    ) -> Response:
        """Frames count from 0. The header `Picture-Geometry` gives the original's size."""
        content, kind, geometry = await draw(
            picture_slots, request, lambda: pictures.picture(workspace.case(case), index, full)
        )
        return Response(content, 200, {"Picture-Geometry": json.dumps(geometry)}, kind)

    @router.get("/cases/{case}/frames/{index}/heatmap")
    async def heatmap(request: Request, case: Number, index: Number) -> Response:
        png = await draw(
            layer_slots, request, lambda: pictures.heatmap(workspace.case(case), index)
        )
        return Response(png, media_type="image/png")

    @router.get("/cases/{case}/frames/{index}/lesions")
    async def lesions(request: Request, case: Number, index: Number) -> list[Json]:
        return await draw(
            layer_slots, request, lambda: pictures.outlines(workspace.case(case), index)
        )

    @router.get("/results.csv")
    def results() -> Response:
        return Response(downloads.results(workspace), media_type="text/csv")

    @router.get("/referrals.csv")
    def referrals() -> Response:
        return Response(downloads.referrals(workspace), media_type="text/csv")

    @router.get("/reviewed-{kind}.csv")
    def reviewed(kind: downloads.LabelKind) -> Response:
        return Response(downloads.label_table(workspace, kind), media_type="text/csv")

    return router
