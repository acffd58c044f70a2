"""The findings as one HTML page that needs no other file, no script and no network."""

import base64
import io
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from priorwise._util.atomic import write_bytes
from priorwise.cli.destinations import PAGE_MARK
from priorwise.cli.findings import Findings, Section
from priorwise.plots import plot_bands, plot_reliability, plot_sweep

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { white-space: nowrap; padding: .3rem 1.2rem .3rem 0;
         text-align: left; border-bottom: 1px solid #dde2e8; }
td:last-child:not(.figure) { white-space: normal; min-width: 18rem; }
th { color: #4d5968; font-weight: 600; }
.figure { text-align: right; }
.plots { display: flex; flex-wrap: wrap; gap: 1.5rem; margin-top: 2rem; }
figure { margin: 0; flex: 1 1 22rem; max-width: 32rem; }
img { width: 100%; max-height: 22rem; object-fit: contain; object-position: left; }
figcaption, .help { color: #4d5968; font-size: .9rem; }
li, pre { overflow-wrap: anywhere; white-space: pre-wrap; }
"""
_HELP = (
    "NLL is the negative log-likelihood of a row's true value, in nats. Lower is better: it "
    "rewards predictions that are both sharp and honest."
)


def write_page(path: Path, targets: list[Findings]) -> None:
    title = escape(targets[0].headline)
    parts = [
        f'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n{PAGE_MARK}',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        *(part for findings in targets for part in _body(findings)),
    ]
    write_bytes(path, "\n".join([*parts, "</body>\n</html>\n"]).encode(errors="replace"))


def _body(findings: Findings) -> list[str]:
    parts = [f"<h1>{escape(findings.headline)}</h1>"]
    if findings.notes:
        parts += ["<ul>", *(f"<li>{escape(note)}</li>" for note in findings.notes), "</ul>"]
    if sections := findings.score_sections():
        parts += [_table(sections[0]), f'<p class="help">{_HELP}</p>', *map(_table, sections[1:])]
        parts += ['<div class="plots">', *(_image(*plot) for plot in _plots(findings)), "</div>"]
    parts += map(_table, findings.column_sections())
    if findings.summary:
        parts.append(f"<h2>Model</h2>\n<pre>{escape(findings.summary)}</pre>")
    return parts


def _table(section: Section) -> str:
    def row(tag: str, cells: list[str]) -> str:
        looks = [' class="figure"' * (place in section.figures) for place in range(len(cells))]
        inner = (f"<{tag}{look}>{escape(c)}</{tag}>" for look, c in zip(looks, cells, strict=True))
        return f"<tr>{''.join(inner)}</tr>"

    rows = "\n".join([row("th", section.header), *(row("td", cells) for cells in section.rows)])
    return f'<h2>{escape(section.title)}</h2>\n<div class="wide"><table>\n{rows}\n</table></div>'


def _plots(findings: Findings) -> Iterator[tuple[Figure, str]]:
    """The page's figures and their captions.

    No text from the table is drawn: matplotlib would read $ as maths, and lack many scripts.
    """
    scored = findings.model
    if findings.sweep:
        factors = [each["factor"] for each in findings.sweep]
        scores = [each.get("nll", math.nan) for each in findings.sweep]  # none if it diverged
        figure = plot_sweep({"held-out rows": (factors, scores)}, ylabel="NLL")
        yield figure, "The held-out score at each weight of the penalty. The best is ringed."
    if scored is None:
        return
    yield (
        plot_reliability(*scored.sample(5_000)),
        "What was promised against what happened. Honest uncertainty lies on the diagonal.",
    )
    if not scored.classes:
        prediction, y = scored.sample(300)
        figure = plot_bands(prediction, y=y, levels=sorted({0.5, findings.level}))
        figure.axes[0].set_ylabel("target")
        yield figure, f"The intervals and the true {findings.data.y.name} of {len(y)} rows."


def _image(figure: Figure, caption: str) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=150, metadata={"Software": None})
    source, caption = base64.b64encode(picture.getvalue()).decode(), escape(caption)
    image = f'<img alt="{caption}" src="data:image/png;base64,{source}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"
