import re
import shutil

import pytest

from edge_rec.training import recipe


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """A copy of the built-in recipes, with one epoch each and narrower layers."""
    copy = shutil.copytree(recipe.BUILT_IN, tmp_path / "recipes")
    monkeypatch.setattr(recipe, "BUILT_IN", copy)
    for file in copy.iterdir():
        text = re.sub(r"epochs = \d+", "epochs = 1", file.read_text())
        file.write_text(text.replace("256\nfeed_forward = 768", "128\nfeed_forward = 128"))
    return copy
