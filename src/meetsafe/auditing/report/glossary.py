"""One line on each term and each attack that a report names."""

import re

TERMS = {
    "Evasion": "The share of attacked images that get a wrong label and no flag. A better attack "
    "may exist, so it is a lower bound.",
    "Budget": "How far an attack may change an image. l-infinity 4/255 moves no pixel by more than "
    "4 grey levels; l2 limits the length of the whole change.",
    "95% interval": "The range in which the true share very probably lies, given so few images.",
    "False alarm": "A clean image that the guard flags. The alarm rate limits their share.",
    "Fooled": "The model gives a label that the attacker wants, whether or not the guard flags it.",
    "Caught": "The share of the images that fooled the model which the guard flagged.",
    "AUROC": "The chance that an attacked image scores above a clean one. 1 is perfect, and 0.5 is "
    "guessing.",
    "Sentinel": "A second network that checks the model's label. A hardened one is trained to "
    "resist attacks.",
    "Masked gradients": "Gradients that mislead an attack's search, so that a guard looks stronger "
    "than it is.",
}
ATTACKS = {
    "fgsm": "One step along the model's gradient.",
    "pgd": "Many small steps along the gradient.",
    "apgd": "Gradient steps that choose their own size.",
    "deepfool": "The shortest way over the nearest class boundary.",
    "ddn": "A search for the smallest change that fools the model.",
    "cw": "Carlini and Wagner's search for the smallest change.",
    "cw with eq. 8": "Carlini and Wagner's search, with the guard's score in its loss.",
    "perc-al": "The change that is least visible as colour.",
    "shadow": "A smooth, faint change, like a shadow.",
    "square": "Random squares, kept if they help. It needs no gradients.",
    "augmented": "Gradient steps that survive rotation, zoom and mirroring.",
    "diverse": "Gradient steps that survive rotation and zoom.",
    "smooth": "Blurred gradient steps that survive rotation and zoom.",
    "coarse": "A change on a coarse grid, with no fine noise.",
    "universal": "One change for all the images.",
    "transfer": "An attack that was made on another model.",
    "own copy": "A search that passes a stricter guard, fitted by the attacker on other images.",
    "adaptive": "Many searches on the model and all the guard's alarms at once.",
    "patch": "A sticker made for one image.",
    "universal-patch": "One sticker for all the images.",
    "sparse": "A few pixels set to extreme colours.",
    "spatial": "The worst of some rotations and shifts.",
    "colour": "The worst of some colour shifts.",
    "corruption": "The worst of blur, noise, grey, low contrast, a border and a caption.",
}
VARIANTS = {
    "jpeg:75": "The result is then saved as JPEG.",
    "resize:1": "The result is then resized by a pixel.",
    "float": "It is not rounded to 8 bits, so no file could hold it.",
    "key unknown": "It does not know the guard's random draws.",
}


def about_attack(name: str) -> str:
    """Explain a row's name, such as "pgd (jpeg:75)"."""
    attack, *variants = re.split(r" \(|\)", name)
    return " ".join([ATTACKS.get(attack, ""), *(VARIANTS.get(v, "") for v in variants)]).strip()
