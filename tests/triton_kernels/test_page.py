import runpy

from tests.project.test_docs import EXAMPLE
from tests.support import ROOT


def test_the_example_prints_what_the_page_says(tmp_path, capsys):
    page = (ROOT / "docs/triton.md").read_text().replace("```py\n", "```python\n")
    ((source, claimed),) = EXAMPLE.findall(page)
    (tmp_path / "example.py").write_text(source)
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out == claimed
