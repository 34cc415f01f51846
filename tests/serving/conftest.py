from importlib.util import find_spec

import pytest
import stub_models
from servers import free_port, serving

from retifuse.inference.predictor import Predictor

collect_ignore_glob = [] if find_spec("fastapi") else ["test_*.py"]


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
