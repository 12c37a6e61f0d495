"""Neighbour scoring beside scikit-learn's, and BRISQUE features beside piq's, on the same data."""

import torch
from piq.brisque import _natural_scene_statistics
from piq.functional import imresize, rgb2yiq
from settings import compare, parser, print_header, setting
from sklearn.neighbors import LocalOutlierFactor

from meetsafe.ops.brisque import brisque_features
from meetsafe.ops.neighbours import k_distances, outlier_factor, reference_densities

NEIGHBOURS, UNITS = 8, 10


def neighbours(references, queries):
    k_distance = k_distances(references, NEIGHBOURS)
    densities = reference_densities(references, k_distance, NEIGHBOURS)

    def ours():
        return outlier_factor(queries, references, k_distance, densities, NEIGHBOURS)

    for setting_name, options in [("defaults", {}), ("brute force", {"algorithm": "brute"})]:
        peer = LocalOutlierFactor(NEIGHBOURS, novelty=True, **options).fit(references)
        assert torch.allclose(ours(), -torch.tensor(peer.score_samples(queries)), rtol=1e-4)
        title = f"LOF ({setting_name}), {len(queries):,} queries, {len(references):,} references"
        compare(title, ours, lambda peer=peer: peer.score_samples(queries))


def piq_features(images):
    luma = 255 * images if images.shape[1] == 1 else rgb2yiq(255 * images)[:, :1].round()
    half = imresize(luma, sizes=(luma.shape[2] // 2, luma.shape[3] // 2))
    return torch.cat([_natural_scene_statistics(luma), _natural_scene_statistics(half)], 1)


if __name__ == "__main__":
    chosen = setting(parser(__doc__).parse_args())
    classifier, images = chosen.classifier, torch.cat([chosen.fitting, chosen.images])
    print_header("Work", "Peer, ms", "MeetSafe, ms", "Speed")
    with torch.no_grad():
        for count in (1, classifier.batch_size):
            batch, title = images[:count], f"BRISQUE, {count} of {images.shape[2]} pixels"
            compare(title, lambda x=batch: brisque_features(x), lambda x=batch: piq_features(x))
        if len(images) >= 10_000:
            layer = classifier.description.blocks[-1]
            traces = (classifier.trace(batch, [layer]) for batch in images.split(250))
            units = torch.cat([t.features[layer].mean(2)[:, :UNITS] for t in traces]).double()
            units = (units - units.mean(0)) / units.std(0)
            for references, queries in [(4000, 128), (4000, 5000), (9000, 1000)]:
                neighbours(units[:references], units[-queries:])
