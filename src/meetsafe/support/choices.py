"""The fixed lists of names that options take. They are here so that `--help` needs no PyTorch."""

NORMS = {"linf": "l-infinity", "l2": "l2"}
EFFORTS = ("quick", "default", "thorough")
ARCHITECTURES = ("resnet18", "resnet50", "vgg13", "vgg16", "vgg19")
DATA_SETS = ("mnist", "fashion-mnist", "cifar10", "stl10", "tiny-imagenet")
REGIMES = ("plain", "al", "rce")
OPTIMISERS = ("sgd", "adamw")
SPACES = ("auto", "pixel", "normalised")
POSTERIORS = ("mean-field", "mnf")
PRIORS = ("gaussian", "cauchy", "gumbel")
SCALES = ("smoke", "small", "paper")
IMAGE_FORMATS = {"png": ".png", "jpeg": ".jpg"}
