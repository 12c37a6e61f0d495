"""Twenty Bayesian passes beside a bare pass and bayesian-torch, and distances beside SciPy's."""

import copy
from functools import partial

import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn
from scipy import stats
from settings import compare, parser, print_header, setting

from meetsafe.bayes import convert, sample
from meetsafe.ops.distances import DISTANCES

PASSES = 20
PEER_SETTINGS = {
    "prior_mu": 0.0,
    "prior_sigma": 1.0,
    "posterior_mu_init": 0.0,
    "posterior_rho_init": -3.0,
    "type": "Reparameterization",
    "moped_enable": True,
    "moped_delta": 0.02,
}


def passes(model, batch):
    count = f"batch of {len(batch)}"
    for posterior in ("mean-field", "mnf"):
        ours = partial(sample, convert(model, posterior=posterior), batch, PASSES)
        compare(
            f"Last layer, {posterior}, against one bare pass, {count}",
            ours,
            lambda: model(batch),
            25,
        )
    dnn_to_bnn(peer := copy.deepcopy(model), PEER_SETTINGS)
    ours = partial(sample, convert(model, "all"), batch, PASSES)

    def loop():
        return torch.stack([peer(batch) for _ in range(PASSES)])

    assert torch.cosine_similarity(ours().mean(0), loop().mean(0)).min() > 0.99
    compare(f"All layers, against bayesian-torch, {count}", ours, loop, 3)


def distances(name, peer):
    """Four images' passes against a class's references, at the detector's own sizes."""
    first, second = torch.randn(4, PASSES, 32), torch.randn(4, 128, 32)

    def loop():
        pairs = zip(first.numpy(), second.numpy(), strict=True)
        return [[[peer(a, b) for b in others] for a in own] for own, others in pairs]

    ours = partial(DISTANCES[name], first, second)
    assert torch.allclose(ours().double(), torch.tensor(loop()).double(), atol=1e-6)
    compare(f"{name.capitalize()} distance, against SciPy", ours, loop, 3)


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    arguments = command.parse_args()
    chosen = setting(arguments)
    print_header("Work", "Peer, ms", "MeetSafe, ms", "Speed")
    with torch.no_grad():
        for size in arguments.batches:
            passes(chosen.bare.module, chosen.classifier.model.normalised(chosen.images[:size]))
        distances("wasserstein", stats.wasserstein_distance)
        distances("energy", stats.energy_distance)
