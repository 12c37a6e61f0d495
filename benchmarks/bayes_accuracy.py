"""A model's accuracy beside that of its Bayesian copies, straight after conversion."""

from dataclasses import replace

import torch
from settings import parser, print_header, print_row, setting

from meetsafe.bayes import convert
from meetsafe.models.classifier import wrap

if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--count", type=int, default=1000)
    arguments = command.parse_args()
    chosen = setting(arguments)
    images, labels = chosen.images[: arguments.count], chosen.labels[: arguments.count]
    model = chosen.classifier.model
    modules = {"The model": model.module} | {
        f"{layers}, {posterior}": convert(model.module, layers, posterior=posterior)
        for layers in ("last", "all")
        for posterior in ("mean-field", "mnf")
    }
    print_header(f"Bayesian layers ({len(images):,} images)", "Accuracy")
    for title, module in modules.items():
        classifier = wrap(replace(model, module=module), images)[0]
        with torch.no_grad():
            logits = [classifier(b) for b in images.split(classifier.batch_size)]
        print_row(title, f"{(torch.cat(logits).argmax(1) == labels).double().mean():.1%}")
