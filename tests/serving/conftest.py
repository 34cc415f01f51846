from contextlib import closing
from importlib.util import find_spec

import pytest
import stub_models
from servers import free_port, serving

from retifuse.inference.predictor import Predictor

collect_ignore_glob = [] if find_spec("fastapi") else ["test_*.py"]


@pytest.fixture(autouse=True)
def data_directory(tmp_path_factory, monkeypatch):
    """In place of the user's own, for a server that a test starts in this process."""
    monkeypatch.delenv("RETIFUSE_TOKEN", raising=False)
    folder = tmp_path_factory.mktemp("user-data")
    monkeypatch.setattr(
        "retifuse.serving.station.workspace.user_data_path", lambda *_, **__: folder
    )
    return folder


@pytest.fixture(scope="session")
def oct_stub(tmp_path_factory):
    return stub_models.oct_model(tmp_path_factory.mktemp("oct-stub"))


@pytest.fixture(scope="session")
def fundus_stub(tmp_path_factory):
    return stub_models.fundus_model(tmp_path_factory.mktemp("fundus-stub"))


@pytest.fixture(scope="session")
def predictor(oct_stub, fundus_stub):
    return Predictor([oct_stub, fundus_stub])


@pytest.fixture(scope="session")
def address(oct_stub, fundus_stub):
    port = free_port()
    with serving(port, "--model", oct_stub, "--model", fundus_stub):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def station(predictor, tmp_path):
    from stations import Station

    with closing(Station(predictor, tmp_path / "workspace")) as started:
        yield started
