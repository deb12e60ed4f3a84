"""The picture of throughput against latency."""

from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

PATH = Path(__file__).parents[2] / "docs" / "throughput.svg"
_OURS = {"color": "#0b62d6", "marker": "o", "linewidth": 2.4, "zorder": 3}
_PEERS = [
    {"color": "#d9730d", "marker": "s"},
    {"color": "#1a8a5a", "marker": "^"},
    {"color": "#8a8a8a", "marker": "D"},
]


def draw(panels, ours, cores, path=PATH):
    """`panels` maps a title to each contender's rate and latency by the number of callers."""
    figure = Figure(figsize=(9.5, 4), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        styles = dict(zip([ours, *(name for name in lines if name != ours)], [_OURS, *_PEERS], strict=True))
        for name, style in styles.items():
            places = [(point["latency"] * 1e3, point["rate"]) for point in lines[name].values()]
            axes.plot(*zip(*places, strict=True), label=name.strip("`"), markersize=5, **style)
        for callers, point in lines[ours].items():
            place = point["latency"] * 1e3, point["rate"]
            axes.annotate(
                callers, place, (-4, 6), textcoords="offset points", ha="right", color=_OURS["color"], size=9
            )
        axes.margins(0.1)
        axes.set(title=title, xscale="log", xlabel="Median latency, ms", ylabel="Calls a second")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(lines), frameon=False
    )
    figure.suptitle(f"Throughput against latency on {cores} cores. Numbers are concurrent callers.", size=11)
    with rc_context({"svg.hashsalt": "aionn"}):
        figure.savefig(path, metadata={"Date": None})
