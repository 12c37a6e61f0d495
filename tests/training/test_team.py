from unittest.mock import Mock

import pytest
import torch

from meetsafe import team


@pytest.mark.parametrize(
    ("gpus", "has_nccl", "others_can", "uses_nccl"),
    [
        (2, True, True, True),
        (1, True, True, False),
        (2, False, True, False),
        (2, True, False, False),
        (0, True, True, False),
    ],
)
def test_nccl_is_used_only_where_every_rank_can(gpus, has_nccl, others_can, uses_nccl, monkeypatch):
    """This is the second of two ranks."""

    def gather(everyone, own):
        everyone[:] = [others_can, own]

    distributed = Mock(
        get_rank=lambda: 1,
        get_world_size=lambda: 2,
        is_nccl_available=lambda: has_nccl,
        all_gather_object=gather,
    )
    monkeypatch.setattr(team, "distributed", distributed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with team.launched() as launched:
        assert (launched.nccl is not None) == distributed.new_group.called == uses_nccl
    assert distributed.init_process_group.call_args.args == ("gloo",)
    assert chosen == [[], [0], [1]][gpus]
