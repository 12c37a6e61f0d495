"""Turn Fashion-MNIST's published files into .npz archives, and cut the demo's images from them.

    python recipes/fashion_mnist.py IDX_FOLDER OUT_FOLDER

Debian's `dataset-fashion-mnist` package has the files. `fashion-demo.npz` holds the first test
images, which the demo's model never trained on.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

DEMO_IMAGES = 4000


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    for name, prefix, count in [
        ("train", "train", None),
        ("test", "t10k", None),
        ("demo", "t10k", DEMO_IMAGES),
    ]:
        images = read_idx(arguments.source / f"{prefix}-images-idx3-ubyte.gz", 16)
        labels = read_idx(arguments.source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        np.savez_compressed(
            arguments.output / f"fashion-{name}.npz",
            images=images.reshape(-1, 28, 28)[:count],
            labels=labels[:count],
        )
