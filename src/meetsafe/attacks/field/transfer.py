"""An attack made on another model than the one that judges it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from meetsafe.attacks.base import Attack
from meetsafe.attacks.field.augmented import Augmented
from meetsafe.attacks.field.common import Prepared
from meetsafe.attacks.objective import Unguarded
from meetsafe.attacks.task import Task
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.setup import checked
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike, resolve_model


def loaded_source(source: ModelLike, victim: Classifier) -> Classifier:
    """Return the source as a classifier of the victim's images, on the victim's device."""
    device = None if isinstance(source, nn.Module | Model) else victim.device
    model = resolve_model(source, device=device)
    model = replace(model, takes=model.geometry.shape if model.geometry else None)
    try:
        loaded = checked(model, victim.geometry, victim.seed, None)
    except ValueError as error:
        raise ValueError(
            f"the source must classify images shaped {victim.geometry.shape}; "
            "wrap it in a module that resizes them"
        ) from error
    if loaded.device != victim.device:
        raise ValueError(f"the source is on {loaded.device}; move it to {victim.device}")
    return loaded


@dataclass(frozen=True)
class Transfer(Augmented):
    """`Augmented`, with every gradient taken from the model `source`. The victim is never asked.

        x = argmax of margin_source(x) within the budget

    A source with as many classes as the victim must number them in the same way. A source with
    other classes is pushed away from its own prediction, so it cannot aim at a target or at the
    harmless classes.

    References:
        Liu et al. 2017, https://arxiv.org/abs/1611.02770

    Args:
        source: A model name, or a module that takes pixels in [0, 1]. Images are resized for a
            named model that has a size of its own. The other options are those of `Augmented`.
    """

    needs_gradients = False

    source: ModelLike | None = None

    def prepared(self, tasks: Iterable[Task]) -> Attack:
        first = next(iter(tasks), None)
        if first is None:
            return self
        if self.source is None:
            raise ValueError("transfer needs a model to attack: give source= (--set source=NAME)")
        source = Unguarded(loaded_source(self.source, first.objective.classifier))
        return Prepared(partial(self._search_on, source))

    def search(self, task: Task) -> Tensor:
        return self.prepared([task]).search(task)

    def _search_on(self, source: Unguarded, task: Task) -> Tensor:
        own, other = source.classifier.classes.count, task.objective.classifier.classes.count
        if own != other and task.goal.targeted:
            raise ValueError(
                f"the source has {own} classes and the model {other}, so it cannot aim at a "
                "target or a harmless class; give a source with the same classes"
            )
        task = task.against(source)
        if own != other:
            task = task.with_goal(labels=task.respond(task.clean).logits.argmax(1))
        return super().search(task)
