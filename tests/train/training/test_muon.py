import pytest
import torch

from fumo_priors import FumoError
from fumo_train import train
from fumo_train.methods.remover import LightRemover
from fumo_train.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (24, 6)])
def test_it_takes_the_steps_that_torchs_own_takes_on_the_flattened_weight(shape):
    torch.manual_seed(0)
    ours = torch.randn(shape).to(memory_format=torch.channels_last if len(shape) == 4 else torch.contiguous_format)
    start, theirs = ours.flatten(1).clone(), ours.flatten(1).clone()
    optimisers = (
        Muon([{"params": [ours]}], 0.01, 0.1, torch.float32),
        torch.optim.Muon([theirs], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (theirs - start).norm()


def test_a_group_with_biases_is_refused(tmp_path, pairs_store, monkeypatch):
    everything = lambda self: [{"params": self.network.parameters(), "muon": True}]  # noqa: E731
    monkeypatch.setattr(LightRemover, "parameter_groups", everything)
    with pytest.raises(FumoError, match="a group for the rest"):
        train("remover", pairs_store, tmp_path, config={"data": {"crop": 32}})
