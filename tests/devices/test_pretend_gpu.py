"""The pretend GPU refuses what a real one refuses, and allows the rest."""

import pytest
import torch
from devices.pretend_gpu import pretend_gpu

MISTAKES = {
    "arithmetic": lambda gpu, cpu: gpu + cpu,
    "a view": lambda gpu, cpu: torch.cat([gpu[1:].detach(), cpu]),
    "in place": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "numpy": lambda gpu, cpu: (2 * gpu).numpy(),
    "index": lambda gpu, cpu: cpu[gpu > 0],
    "assignment": lambda gpu, cpu: gpu.__setitem__(gpu > 0, cpu),
    "generator": lambda gpu, cpu: torch.rand(3, device=gpu.device, generator=torch.Generator()),
    "module": lambda gpu, cpu: torch.nn.Linear(3, 1).to(gpu.device)(cpu),
    "gradient": lambda gpu, cpu: torch.autograd.grad(gpu.requires_grad_().sum(), gpu)[0] + cpu,
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mixing_devices_is_refused(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MISTAKES[mistake](torch.ones(3, device=gpu.device), torch.ones(3))


def test_what_a_gpu_allows_works_and_waits_are_counted(gpu):
    here = torch.arange(3.0)
    there = (here.to(gpu.device) * torch.tensor(2.0)).flip(0)
    assert (there.device, here.device.type, gpu.waits) == (gpu.device, "cpu", {"upload": 1})
    assert there[there > 0].cpu().numpy().tolist() == [4, 2]
    assert there.any()
    assert gpu.waits == {"upload": 1, "index": 1, "download": 1, "__bool__": 1}


def test_only_mps_lacks_float64():
    with pretend_gpu("cuda"):
        assert torch.ones(1).cuda().double().is_cuda
    with pretend_gpu("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(1).to("mps").double()


def test_dividing_by_255_rounds_as_on_cuda(cuda):
    levels = torch.arange(256.0)
    assert int(((levels.cuda() / 255).cpu() != levels / 255).sum()) == 126
