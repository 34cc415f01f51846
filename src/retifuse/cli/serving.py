"""The command `serve`."""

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
        str, typer.Option(help="If other machines can reach it, set RETIFUSE_TOKEN.")
    ] = "127.0.0.1",
    port: int = 8000,
    workspace: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for images and readings.",
            show_default="in your data directory",
        ),
    ] = None,
    no_workspace: Annotated[
        bool, typer.Option("--no-workspace", help="Store no images, and serve no page.")
    ] = False,
    max_megabytes: Annotated[
        int, typer.Option(min=1, help="The size limit of one request.")
    ] = 1024,
    max_waiting: Annotated[
        int, typer.Option(min=1, help="How many requests may wait for an answer.")
    ] = 128,
    dicom_port: Annotated[
        int | None, typer.Option(help="The port for C-ECHO and C-STORE.", rich_help_panel=_DICOM)
    ] = None,
    dicom_folder: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="The folder for reports and waiting images.", rich_help_panel=_DICOM
        ),
    ] = Path("retifuse-dicom"),
    dicom_caller: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TITLE", help="The AE title of an allowed sender.", rich_help_panel=_DICOM
        ),
    ] = None,
    pacs: Annotated[
        str | None,
        typer.Option(
            metavar="TITLE@HOST:PORT",
            help="The PACS that gets the reports.",
            rich_help_panel=_DICOM,
        ),
    ] = None,
) -> None:
    """Start the reading station, the HTTP API and, if asked, a DICOM node."""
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
