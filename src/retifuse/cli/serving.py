"""`serve`."""

from pathlib import Path
from typing import Annotated

import typer

import retifuse
from retifuse.cli.options import Models
from retifuse.errors import RetifuseError

_DICOM = "DICOM node"


def serve(
    models: Models = None,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a token in RETIFUSE_TOKEN.")
    ] = "127.0.0.1",
    port: int = 8000,
    workspace: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keeps images and readings.", show_default="in your data directory"
        ),
    ] = None,
    no_workspace: Annotated[
        bool, typer.Option("--no-workspace", help="Keep no image, and offer no page.")
    ] = False,
    max_megabytes: Annotated[int, typer.Option(min=1, help="Of one request.")] = 1024,
    max_waiting: Annotated[int, typer.Option(min=1, help="Requests; more get 503.")] = 128,
    dicom_port: Annotated[
        int | None, typer.Option(help="Accept C-ECHO and C-STORE here.", rich_help_panel=_DICOM)
    ] = None,
    dicom_folder: Annotated[
        Path,
        typer.Option(metavar="DIR", help="For waiting images and reports.", rich_help_panel=_DICOM),
    ] = Path("retifuse-dicom"),
    dicom_caller: Annotated[
        list[str] | None,
        typer.Option(metavar="TITLE", help="An AE title that may send.", rich_help_panel=_DICOM),
    ] = None,
    pacs: Annotated[
        str | None,
        typer.Option(metavar="TITLE@HOST:PORT", help="Send reports on.", rich_help_panel=_DICOM),
    ] = None,
) -> None:
    """Put models behind a web page, an HTTP API and a DICOM node."""
    if workspace and no_workspace:
        raise RetifuseError("--workspace and --no-workspace contradict each other. Give one.")
    retifuse.serve(
        *models or (),
        host=host,
        port=port,
        workspace=workspace or not no_workspace,
        max_megabytes=max_megabytes,
        max_waiting=max_waiting,
        dicom_port=dicom_port,
        dicom_folder=dicom_folder,
        dicom_callers=dicom_caller or (),
        pacs=pacs,
    )
