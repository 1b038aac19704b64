import os
import shutil
import threading
import uuid
from contextlib import ExitStack

import pytest
from support import stores

from prebake.store.storage import objects


@pytest.fixture(scope="package", params=["moto", "seaweedfs"])
def server(request, tmp_path_factory):
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in stores.ENVIRONMENT.items():
            patch.setenv(name, value)
        if request.param == "moto":
            port = stack.enter_context(stores.moto())
        elif program := shutil.which("weed"):
            port = stack.enter_context(stores.seaweed(program, tmp_path_factory.mktemp("weed")))
        else:
            pytest.skip("needs SeaweedFS")
        proxy = stack.enter_context(stores.Proxy(port))
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(proxy.shutdown)
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        objects.Objects("s3://bucket").system.mkdir("bucket")
        yield proxy


@pytest.fixture
def proxy(server):
    server.reset()
    yield server
    server.reset()


@pytest.fixture
def bucket(proxy):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(objects, "PAUSES", (0.001,) * len(objects.PAUSES))
