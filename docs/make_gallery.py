"""Writes gallery.md by running the calculus: python docs/make_gallery.py"""

from pathlib import Path
from typing import NamedTuple

from priorwise.calculus import analyse


class Entry(NamedTuple):
    title: str
    remark: str
    penalty: str
    family: str = "gaussian"
    sigma: float | None = None


KL = "(mu**2 + sigma**2 - 1)/2 - log(sigma)"
HUBER = "where(abs(mu) < 1, mu**2/2, abs(mu) - 1/2)"
ENTRIES = [
    Entry("Weight decay", "It lacks the variance and entropy terms of a KL.", "lambda*mu**2"),
    Entry(
        "Weight decay at a fixed scale",
        "The missing terms are constant once sigma is.",
        "lambda*mu**2",
        sigma=0.1,
    ),
    Entry("L1", "A kink cannot come from averaging over a Gaussian.", "lambda*abs(mu)"),
    Entry(
        "L1 with point estimates",
        "With no averaging, it is the Laplace prior.",
        "lambda*abs(mu)",
        "dirac",
    ),
    Entry("Elastic net", "The kink of L1 remains.", "abs(mu) + mu**2/2"),
    Entry(
        "Group lasso",
        "Two groups of weights, each repaired as a block.",
        "norm(mu[0:2]) + norm(mu[2:4])",
    ),
    Entry("Huber", "One continuous derivative is too few for a Gaussian.", HUBER, sigma=0.5),
    Entry(
        "Huber with Laplace posteriors",
        "One continuous derivative is enough here.",
        HUBER,
        "laplace",
        0.5,
    ),
    Entry("Log-cosh", "Smooth on the real line, but singular off it.", "log(cosh(mu))", sigma=0.5),
    Entry("Cosine quantisation", "It pulls weights towards multiples of tau.", "-cos(2*pi*mu/tau)"),
    Entry(
        "Cosine quantisation, damped",
        "With weight decay, so that the prior is proper.",
        f"{KL} - exp(-2*pi**2*sigma**2)*cos(2*pi*mu)",
    ),
    Entry("Beta-VAE", "A factor tempers the KL. It does not rescale the prior.", f"beta*({KL})"),
    Entry("Free bits", "The KL, with a floor of half a nat.", f"max({KL}, 1/2)"),
    Entry(
        "Sparse variational dropout",
        "A fitted approximation to the KL to the log-uniform prior, which the repair recovers.",
        "log(1 + mu**2/sigma**2)/2 - 0.63576*sigmoid(1.8732 + 1.48695*log(sigma**2/mu**2))",
    ),
    Entry("Squared Wasserstein distance", "To a standard Gaussian.", "mu**2 + (sigma - 1)**2"),
]
PAGE = Path(__file__).with_name("gallery.md")


def render() -> str:
    table = ["| Regulariser | Family | Scale | Verdict | Reason |", "|---|---|---|---|---|"]
    sections = []
    for title, remark, penalty, family, sigma in ENTRIES:
        found = analyse(penalty, family, sigma, time_limit=120)
        scale = sigma or ("free" if found.family.has_scale else "none")
        link = f"[{title}](#{title.lower().replace(',', '').replace(' ', '-')})"
        table.append(f"| {link} | {family} | {scale} | `{found.verdict}` | {found.reason or ''} |")
        options = f" --family {family}" * (family != "gaussian") + f" --sigma {sigma}" * bool(sigma)
        command = f'$ priorwise explain "{penalty}"{options}'
        sections.append(f"## {title}\n\n{remark}\n\n```text\n{command}\n{found}\n```")
    introduction = (
        "# Gallery\n\nWhat the calculus says about well-known regularisers. "
        "[The calculus](calculus.md) explains each field.\n"
        "`python docs/make_gallery.py` writes this page."
    )
    return "\n\n".join([introduction, "\n".join(table), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
