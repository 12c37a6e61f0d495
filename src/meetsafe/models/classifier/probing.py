"""Running a module on a few fixed images, once, to find out what kind of model it is."""

from dataclasses import replace

import torch

from meetsafe.models.classifier.core import Classifier
from meetsafe.models.classifier.description import Description
from meetsafe.models.classifier.layers import survey
from meetsafe.models.classifier.modes import eval_mode, full_float32
from meetsafe.models.classifier.outputs import (
    SoftmaxRecorder,
    find_scores,
    output_form,
    scores_place,
)
from meetsafe.ops.closeness import agree
from meetsafe.support.randomness import seeded


@torch.no_grad()
@full_float32()
def probed(classifier: Classifier, *, steady: bool = False) -> Classifier:
    """Return the classifier with its description filled in.

    `steady` says that it is known to be neither random nor batch-dependent, which spares passes.
    """
    module, probe = classifier.module, classifier.model.one_batch(classifier.probe())
    with eval_mode(module), seeded(classifier.seed, classifier.module_device):
        with SoftmaxRecorder() as recorder, survey(module, len(probe)) as layers:
            output = classifier.raw_output(probe)
        scores = find_scores(output, len(probe), place := scores_place(output, len(probe)))
        scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        form = output_form(scores, recorder, scripted=scripted)
        found = Description(form, scores.shape[1], place=place)
        if steady:
            return replace(classifier, description=replace(found, layers=layers))
        classifier = replace(classifier, description=found)
        logits = classifier.forward(probe)
        if is_random := not agree(logits, classifier.forward(probe), 1e-5):
            with classifier.fixed_draws():
                logits = classifier.forward(probe)
        # The first image moves to the end of a batch of other images.
        with classifier.fixed_draws():
            moved = classifier.forward(torch.cat([1 - probe[1:], probe[:1]]))
    batch_dependent = not agree(logits[:1], moved[-1:], 1e-5 if is_random else 1e-3)
    found = replace(found, is_random=is_random, batch_dependent=batch_dependent, layers=layers)
    return replace(classifier, description=found)
