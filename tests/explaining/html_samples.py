"""Failures to draw, and a reader of what was drawn."""

import re
from html.parser import HTMLParser

import numpy as np
from numba import cuda, float32

import refcheck
from tests.support import beyond, normal

MARKUP = '<img src="missing.png" onerror="console.error(1)"><script>console.error(2)</script>&lt;'
WIDTH = 32


@cuda.jit
def racy_reverse(x, y):
    staged = cuda.shared.array(WIDTH, float32)
    i = cuda.threadIdx.x
    staged[i] = 0
    cuda.syncthreads()
    staged[i] = x[i]
    y[i] = staged[WIDTH - 1 - i]


RACING_LINES = ["staged[i] = x[i]", "y[i] = staged[WIDTH - 1 - i]"]


def race():
    inputs = normal(WIDTH), refcheck.out(WIDTH, "float32")
    return refcheck.check(racy_reverse[1, WIDTH], np.flip, inputs, device="cpu")


def every_kind_of_damage():
    def double(x, y):
        y[:, :96] = 2 * x[:, :96]
        y[8:16, 16:32] = np.nan
        # An error of 1 would lie on the edge between two bars of the histogram.
        y[32:, :8] += 2
        beyond(y, y.size + 1)[0] = 1

    inputs = normal(40, 100), refcheck.out((40, 100), "float32")
    return refcheck.check(double, lambda x: 2 * x, inputs, strategy=refcheck.Pointwise(atol=1e-4))


def one_wrong(shape, index, strategy=None):
    actual = np.ones(shape, np.float32)
    actual[index] = 3
    return refcheck.compare(actual, np.broadcast_to(np.float32(1), shape), strategy)


class Page(HTMLParser):
    """The tags of a page, and its text by the classes that enclose it."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self._open, self._texts = [], [], []
        self.feed(markup)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag not in ("meta", "link"):
            self._open.append((tag, (dict(attributes).get("class") or "").split()))

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        names = {name for tag, classes in self._open for name in (tag, *classes)}
        if data.strip() and "style" not in names:
            self._texts.append((names, data.strip().replace("\xa0", " ")))

    def texts(self, *names):
        return [data for enclosing, data in self._texts if enclosing >= set(names)]

    def legend(self):
        texts = self.texts("rc-legend")
        counts = (int(count.replace(",", "")) for count in texts[1::2])
        return dict(zip(texts[::2], counts, strict=True))

    def boxes(self, state):
        """The left, top, width and height of each box in the first shape of that state."""
        outline = next(a["d"] for _, a in self.tags if a.get("class") == f"rc-{state}")
        found = re.findall(r"M([\d.]+) ([\d.]+)h([\d.]+)v([\d.]+)", outline)
        return [tuple(map(float, box)) for box in found]
