"""The examples in the manual."""

import re
from contextlib import chdir

from tests.real_data import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run(function, folder):
    """The one example of that function of the API. Returns its variables."""
    (code,), variables = (block for block in blocks("python.md", "python") if f"api.{function}(" in block), {}
    with chdir(folder):
        exec(code, variables)
    return variables
