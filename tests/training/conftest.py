import os
import re

import pytest

from tests.helpers import ROOT


@pytest.fixture(scope="session")
def installed_metadata(tmp_path_factory):
    """A folder with the entry points that installing this checkout would write."""
    folder = tmp_path_factory.mktemp("site")
    (info := folder / "shardify-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shardify\nVersion: 0\n")
    project = (ROOT / "pyproject.toml").read_text()
    groups = re.findall(r'\[project\.entry-points\."(.+)"\]\n(.+) = "(.+)"', project)
    (info / "entry_points.txt").write_text("".join("[{}]\n{} = {}\n".format(*g) for g in groups))
    return folder


@pytest.fixture(autouse=True)
def _as_installed(installed_metadata, monkeypatch):
    monkeypatch.syspath_prepend(installed_metadata)
    paths = [str(installed_metadata), str(ROOT), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
