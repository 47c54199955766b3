"""The pictures."""

from matplotlib.figure import Figure

from benchmarks.findings import number

_OURS, _LOGGED, _PEERS = "#1f6fb2", "#8fbbe0", "#a6a6a6"


def bars(path, rows):
    """Rows of panels. Each row maps its workloads to the milliseconds of each system."""
    if not (rows := [row for row in rows if row]):
        return
    heights = [1 + 0.28 * max(map(len, row.values())) for row in rows]
    width = max(sum(_panel_width(times) for times in row.values()) for row in rows)
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    strips = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for strip, row in zip(strips, rows, strict=True):
        panels = strip.subplots(1, len(row), squeeze=False)[0]
        for axes, (work, times) in zip(panels, row.items(), strict=True):
            _panel(axes, work, times)
    figure.savefig(path, dpi=120)


def _panel_width(times):
    """In inches, with room for the longest label."""
    return 2.8 + 0.08 * max(map(len, times))


def _panel(axes, title, times):
    systems = sorted(times, key=times.get, reverse=True)
    drawn = axes.barh(systems, [times[s] for s in systems], color=[_colour(s) for s in systems])
    axes.bar_label(drawn, fmt=number, padding=3)
    axes.set(title=title, xlabel="ms per step (less is better)", xlim=(0, 1.15 * times[systems[0]]))
    axes.spines[["top", "right"]].set_visible(False)


def curves(path, x_label, y_label, lines):
    """`lines` maps a label to its (x, y) points."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (label, points), colour in zip(lines.items(), (_OURS, _PEERS), strict=False):
        axes.plot(*zip(*points, strict=True), label=label, color=colour)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def by_workers(path, modes):
    """`modes` maps each mode and number of workers to its figures, each of which gets a panel."""
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    first = next(iter(modes.values()))
    for axes, key in zip(figure.subplots(1, len(first[1])), first[1], strict=True):
        for (mode, own), colour in zip(modes.items(), (_LOGGED, _OURS, _PEERS), strict=False):
            axes.plot([*own], [one[key] for one in own.values()], "o-", label=mode, color=colour)
        axes.set(title=key, xlabel="Workers", xticks=[*first], ylim=(None if "AUC" in key else 0))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def _colour(system):
    return _PEERS if "Shardwell" not in system else _LOGGED if system.endswith("log") else _OURS
