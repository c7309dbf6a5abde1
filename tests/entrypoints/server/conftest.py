import pytest

import edgeinfer
from support.servers import StepGate, run_server_thread


@pytest.fixture(scope="module")
def model(tiny_llama):
    with edgeinfer.load(tiny_llama, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def client(model):
    """A client of a server with small limits."""
    with run_server_thread(model, max_body_mib=4, max_queue=4, max_images=2) as client:
        yield client


@pytest.fixture
def gate(model, client, monkeypatch):
    """Stops the steps of `model`. After the test, checks that the server holds nothing."""
    gate = StepGate(model, monkeypatch)
    yield gate
    gate.allow_steps()
    client.wait_for_metric("queue_places", 0)
    model.scheduler.step()  # Frees cancelled jobs, in case the gate skipped the step that would have.
    for name in ("running", "waiting", "uploads", "reserved_bytes", "kv_cache_bytes"):
        client.wait_for_metric(name, 0)
