"""Reports as HTML, with no script and nothing to fetch."""

from refcheck.report.html.page import html_page

__all__ = ["html_page"]
