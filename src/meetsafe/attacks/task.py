"""One batch of images to attack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Response, Unguarded
from meetsafe.models.classifier import EXACT, Execution
from meetsafe.ops.gradients import gradient_of
from meetsafe.ops.margins import is_among

# Without the key, a success must hold by this many standard deviations of the draws' noise, so that
# it also holds on the guard's own draws.
NOISE_SAMPLES, NOISE_DEVIATIONS = 4, 2.5


@dataclass(frozen=True)
class Task:
    """A batch of clean images, and what an attack's `search` may use to change them.

    Attributes:
        objective: The classifier or guard under attack.
        clean: The images, as floats in [0, 1] shaped (N, C, H, W).
        goal: The labels and any targets, with the losses that lead there.
        budget: How far each image may move.
        generator: The source of all random choices. It is on the CPU.
        execution: How the networks are run during the search.
        clearance: How far under its limit each alarm must be for a win.
        key_known: Whether the search meets the very draws by which a keyed objective judges it.
    """

    objective: Objective
    clean: Tensor
    goal: Goal
    budget: Budget
    generator: torch.Generator
    execution: Execution = EXACT
    clearance: Tensor | float = 0.0
    key_known: bool = False

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, clean=self.clean[rows], goal=self.goal[rows])

    @property
    def guarded(self) -> bool:
        return self.objective.threshold is not None

    @property
    def is_watched(self) -> bool:
        """Whether the objective can flag every class that the goal aims at."""
        harmless, goal = self.objective.harmless, self.goal
        if harmless and not goal.allowed and goal.targets is not None:
            return bool(is_among(goal.targets, harmless).all())
        return not harmless or (bool(goal.allowed) and set(goal.allowed) <= set(harmless))

    def with_goal(self, **changes: Any) -> Self:
        return replace(self, goal=replace(self.goal, **changes))

    def against(self, objective: Objective) -> Self:
        """Aim the task at another objective, such as one part of a guard.

        Args:
            objective: The new classifier or guard to attack.

        Returns:
            A task with the same images, goal and budget.
        """
        return replace(self, objective=objective, clearance=0.0)

    def unguarded(self) -> Self:
        return self.against(Unguarded(self.objective.classifier))

    def exact(self) -> Self:
        """Return the task run on the user's own module, not on a faster copy."""
        return replace(self, execution=replace(self.execution, tuned=False))

    def full_precision(self) -> Self:
        """Return the task run without bfloat16."""
        return replace(self, execution=replace(self.execution, low_precision=False))

    @torch.no_grad()
    def as_known_to_attacker(self) -> Self:
        """Replace a secret key's draws by fresh ones, and ask for wins that clear their noise."""
        if self.key_known or not self.objective.keyed:
            return self
        blind = replace(self, execution=replace(self.execution, fresh_draws=True))
        # The noise is measured at the predicted classes, as the alarms of a win will be.
        predicted = self.objective.classifier(self.clean).argmax(1)
        sampler = blind.exact().with_goal(targets=predicted)
        responses = [sampler.respond(self.clean) for _ in range(NOISE_SAMPLES)]
        margins = torch.stack([self.goal.margin(response.logits) for response in responses])
        alarms = torch.stack([response.alarms for response in responses])
        confidence = self.goal.confidence + float(_allowance(margins))
        return replace(blind.with_goal(confidence=confidence), clearance=_allowance(alarms))

    def respond(self, images: Tensor) -> Response:
        """Run the model or guard, differentiably.

        Args:
            images: A candidate for each clean image.

        Returns:
            The logits and the alarms. An image passes a guard if no alarm is above 0.
        """
        response = self.objective.respond(images, self.goal.wanted_class, self.execution)
        alarms, harmless = response.alarms + self.clearance, self.objective.harmless
        if not self.is_watched:
            watched = is_among(self.goal.wanted_class(response.logits.detach()), harmless)
            return Response(response.logits, alarms.where(watched[:, None], -1.0))
        return response._replace(alarms=alarms)

    def class_scores(self, images: Tensor) -> Tensor:
        """Return a score for each image and class, by which an attack ranks its targets."""
        return self.objective.class_scores(images, self.execution)

    def ascent(
        self, images: Tensor, gain: Callable[[Response], Tensor] | None = None
    ) -> tuple[Tensor, Response]:
        """Take a gradient.

        Args:
            images: The point at which to take it.
            gain: What to differentiate. By default it is `goal.gain`, which on a guard includes
                the alarms.

        Returns:
            The gradient, with 0 in place of NaN, and the response at the images.
        """
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            response = self.respond(leaf)
            gradient = gradient_of((gain or self.goal.gain)(response), leaf)
        return gradient, Response(response.logits.detach(), response.alarms.detach())

    def confirmed(self, images: Tensor, among: Tensor | None = None) -> Tensor:
        """Check candidates on the user's own module, not on a faster copy.

        Args:
            images: A candidate for each clean image.
            among: A mask of the images to check. By default all are checked.

        Returns:
            Whether each image meets the goal. It is False for those that were not checked.
        """
        everything = torch.ones_like(self.goal.labels, dtype=torch.bool)
        won = everything if among is None else among.clone()
        if won.any():
            task = self[won].exact()
            won[won.clone()] = task.goal.won(task.respond(images[won]))
        return won


def _allowance(samples: Tensor) -> Tensor:
    """Return room for the noise in values shaped (draws, N, ...), pooled over the images."""
    variances = (samples - samples.mean(0)).square().sum(0) / (len(samples) - 1)
    return NOISE_DEVIATIONS * variances.nanmean(0).sqrt().nan_to_num()
