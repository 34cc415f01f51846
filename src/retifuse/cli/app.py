"""The commands. Each imports its libraries only when it runs, so that `--help` is fast."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import retifuse
from retifuse.cli import assessing, predicting, serving, training
from retifuse.cli.display import show
from retifuse.errors import RetifuseError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)


class _Command(TyperCommand):
    """Refuses a single-value option that is given twice. Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise RetifuseError(
                    f"{option.opts[0]} takes one value, but is given {count} times. Keep one."
                )
        return super().parse_args(ctx, args)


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
    predicting.embed,
    predicting.info,
    serving.serve,
):
    app.command(cls=_Command)(command)
