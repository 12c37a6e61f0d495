"""A guard never judges for a model that is no longer the one it was fitted to."""

import os
import threading
import time

import pytest
import torch
from helpers import fit

import meetsafe
from meetsafe.models import assets
from meetsafe.models.names import resolve_model
from meetsafe.support.ownership import running_command


def fused_step(model):
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.rand(4, 1, 28, 28)).sum().backward()
    optimiser.step()


def largest(model):
    return max(model.parameters(), key=torch.numel)


CHANGES = {
    "in place": lambda model: model.head.bias.detach().add_(1),
    "fused optimiser": fused_step,
    "through data": lambda model: largest(model).data.mul_(1.5),
    "one weight": lambda model: largest(model).data.view(-1)[777].add_(0.01),
    "through numpy": lambda model: largest(model).detach().numpy().fill(0),
    "rows swapped": lambda model: largest(model).data.copy_(largest(model).data.flip(0)),
    "columns swapped": lambda model: largest(model).data.copy_(largest(model).data.flip(1)),
    "running mean": lambda model: model.blocks[0][2].running_mean.data.add_(1),
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_every_use_refuses_changed_weights(model, guard_file, clean, tmp_path, change, exact):
    guard = meetsafe.load(guard_file, model, exact=exact)
    assert len(guard(clean[:3])) == 3
    CHANGES[change](model)
    for use in (
        lambda: guard(clean[:1]),
        lambda: list(guard.scan(clean[:3])),
        lambda: guard.save(tmp_path / "guard"),
        lambda: guard.recalibrate(clean[:50]),
        lambda: meetsafe.attack(guard, clean[:1], [0], eps="8/255"),
    ):
        with pytest.raises(ValueError, match="model's weights changed"):
            use()


def test_a_change_to_an_integer_buffer_is_noticed(model, clean):
    model.register_buffer("order", torch.arange(10))
    guard = fit(model, clean[:60])
    model.order.data[:2] = torch.tensor([1, 0])
    with pytest.raises(ValueError, match="model's weights changed"):
        guard(clean[:1])


def test_a_move_to_another_type_or_layout_is_followed(model, clean):
    guard = fit(model, clean[:100])
    before = guard(clean[:9]).score
    model.double().to(memory_format=torch.channels_last)
    assert torch.allclose(guard(clean[:9]).score, before, atol=1e-3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_forked_during_a_pass_can_judge(model, guard_file, clean):
    guard, entered = meetsafe.load(guard_file, model, exact=True), threading.Event()
    model.register_forward_pre_hook(lambda *_: entered.set() or time.sleep(0.2))
    (thread := threading.Thread(target=guard, args=[clean[:1]])).start()
    entered.wait()
    if (child := os.fork()) == 0:
        threading.Timer(20, os._exit, [1]).start()
        torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork.
        os._exit(len(guard(clean[:2])))
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_only_networks_that_others_can_reach_are_read_again(model_name, clean, monkeypatch):
    read = []
    monkeypatch.setattr("meetsafe.guard.judge.checksum", lambda module: read.append(module))

    def reads(model):
        guard = fit(model, clean[:50], detector="squeezing")
        read.clear()
        guard(clean[:1])
        return len(read)

    assert reads(assets.SENTINEL) == 0
    assert reads(model_name) == reads(resolve_model(assets.SENTINEL)) == 1
    with running_command():
        assert reads(model_name) == 0
