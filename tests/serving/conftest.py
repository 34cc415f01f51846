from importlib.util import find_spec

import pytest
from servers import free_port, serving

collect_ignore_glob = [] if find_spec("fastapi") else ["test_*.py"]


@pytest.fixture(scope="session")
def address(oct_run, dr_run):
    port = free_port()
    with serving(port, "--model", oct_run, "--model", dr_run):
        yield f"http://127.0.0.1:{port}"
