"""The figures of a comparison."""

from matplotlib.figure import Figure

from retifuse.comparison.scores import BETTER, WORSE, Rows

_COLOURS = {BETTER: "#14703c", WORSE: "#b3261e"}


def differences(rows: Rows) -> Figure:
    sets = {"": "Test split"} | ({"external_": "Outside set"} if "external_n" in rows[0] else {})
    figure = Figure(figsize=(9.5, 1.2 + 0.3 * len(rows)), layout="constrained")
    grid = figure.subplots(1, len(sets), squeeze=False, sharey=True)[0]
    for axes, (prefix, title) in zip(grid, sets.items(), strict=True):
        axes.axvline(0, color="grey", linewidth=0.8)
        for at, row in enumerate(rows):
            colour = _COLOURS.get(row[f"{prefix}verdict"], "#4d5866")
            gap, *ends = (100 * row[f"{prefix}difference{end}"] for end in ("", "_low", "_high"))
            axes.hlines(at, *ends, color=colour)
            axes.plot(gap, at, "o", color=colour)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Difference (points)")
    grid[0].set_yticks(range(len(rows)), [f"{n}. {r['variant']}" for n, r in enumerate(rows, 1)])
    grid[0].invert_yaxis()
    return figure


def cost(rows: Rows) -> Figure:
    figure = Figure(figsize=(4.6, 3.9), layout="constrained")
    axes = figure.subplots()
    for number, row in enumerate(rows, 1):
        place = row["macs"] / 1e9, row["balanced_accuracy"]
        axes.plot(*place, "o", color="C1" if number == 1 else "C0", zorder=3 if number == 1 else 2)
        shift = (5, 1) if number % 2 else (-6 - 5 * len(str(number)), 1)
        axes.annotate(str(number), place, shift, textcoords="offset points", fontsize=8)
    axes.set(xlabel="Multiply-accumulates (billions)", ylabel="Balanced accuracy", xlim=(0, None))
    return figure
