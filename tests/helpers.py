import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import meetsafe
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.task import Task
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.guard.alarm_shares import ShareSearch
from meetsafe.guard.core import judge_of
from meetsafe.guard.objective import Guarded
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import wrap
from meetsafe.training import loop

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# Equal thread counts give equal rounding.
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


class Wrapped(nn.Module):
    """A model whose output passes through `after`."""

    def __init__(self, inner, after):
        super().__init__()
        self.inner, self.after = inner, after

    def forward(self, images):
        return self.after(self.inner(images))


def fit(model, images, alarm_rate=0.1, backbone=None, **options):
    return meetsafe.fit(model, images, alarm_rate, backbone=backbone, verbose=False, **options)


def fit_as_own_sentinel(model, images, *rate, **options):
    """A copy of the model catches nothing new, so here its share of the alarms is fixed."""
    shares = dict(enumerate([0.17 * part / 20 for part in (1, 14, 1, 4)] + [0.83]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShareSearch, "best", lambda search, alarms: shares)
        return fit(model, images, *rate, sentinel=model, **options)


def task_on(objective, images, labels, budget, **options):
    objective = Guarded(judge_of(objective)) if isinstance(objective, meetsafe.Guard) else objective
    return Task(objective, images, Goal(labels), budget, torch.Generator(), **options)


def scorer_of(guard):
    return judge_of(guard).scorer


def classifier_of(model, images, **options):
    return wrap(model, images, **options)[0]


def colour_net(classes=4, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, stride=2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, classes),
    ).eval()


def linear_net(shape, classes, seed=0):
    """A linear model whose classes all tie at mid-grey."""
    torch.manual_seed(seed)
    layer = nn.Linear(int(np.prod(shape)), classes)
    nn.init.normal_(layer.weight)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), layer).eval()


def smooth_images(count, channels=3, size=(16, 16), seed=0):
    coarse = torch.rand(count, channels, 4, 4, generator=torch.Generator().manual_seed(seed))
    return (nn.functional.interpolate(coarse, size, mode="bilinear") * 255).round() / 255


def picture(image):
    return Image.fromarray((image * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())


def write_folder(folder, images, names=None):
    paths = [folder / name for name in names or [f"{i:04}.png" for i in range(len(images))]]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(image).save(path, "PNG")
    return paths


def archive(path, labelled, rows=slice(None)):
    images, labels = (part[rows] for part in labelled)
    np.savez(path, images=(images.squeeze(1) * 255).round().byte(), labels=labels)
    return path


def train_until_killed(examples, recipe, path, step):
    save = Checkpoint.save

    def killed(state, path):
        if state.step == step:
            save(state, path)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(Checkpoint, "save", killed)
        loop.train_network(examples, recipe, path, torch.device("cpu"))


def on_grid(images):
    return torch.equal((images * 255).round() / 255, images)


def brighten(images):
    return 0.9 * images + 0.1


def fitting_set(model, images):
    classifier, source = wrap(model, images)
    return FittingSet(
        classifier,
        classifier.images(source),
        torch.Generator().manual_seed(0),
        attack=lambda _, x: brighten(x),
    )


@torch.no_grad()
def measured(signal, model, fitting, images):
    fitting = fitting_set(model, fitting)
    signal.fit(fitting)
    return signal(images, fitting.classifier.trace(images, signal.layers), fitting.classifier)
