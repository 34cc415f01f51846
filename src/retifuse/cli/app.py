"""The commands. Each imports what it needs when it runs, so that the shell answers at once."""

from typing import Annotated

import typer

import retifuse
from retifuse.cli import assessing, predicting, serving, training
from retifuse.cli.display import show

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)


def _show_version(asked: bool) -> None:
    if asked:
        show(f"retifuse {retifuse.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Classify OCT B-scans and fundus photographs. Research software, not a medical device."""


for command in (
    predicting.predict,
    assessing.audit,
    training.train,
    assessing.evaluate,
    assessing.calibrate,
    training.compare,
    predicting.info,
    serving.serve,
):
    app.command()(command)
