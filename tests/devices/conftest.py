from dataclasses import replace

import pytest
from devices.pretend_gpu import pretend_gpu

from meetsafe.auditing.trials import EFFORTS


@pytest.fixture(autouse=True)
def brief_audits(monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], steps=0.01))


@pytest.fixture(params=["cuda", "mps"])
def gpu(request):
    with pretend_gpu(request.param) as pretend:
        yield pretend


@pytest.fixture
def cuda():
    with pretend_gpu("cuda") as pretend:
        yield pretend
