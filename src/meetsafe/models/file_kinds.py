"""Telling what kind of model a file or a folder holds, without loading it."""

import json
import os
import zipfile
from pathlib import Path

_THEN = "and then give model.onnx"
_KERAS = (
    "a Keras model; convert it with "
    f"keras.saving.load_model(PATH).export('model.onnx', format='onnx'), {_THEN}"
)
_TF2ONNX = f"convert it with `python -m tf2onnx.convert --{{}} PATH --output model.onnx`, {_THEN}"
_SAVED_MODEL = "a TensorFlow SavedModel; " + _TF2ONNX.format("saved-model")
FOREIGN = {
    ".keras": _KERAS,
    ".h5": _KERAS,
    ".hdf5": _KERAS,
    ".tflite": "a TFLite model; " + _TF2ONNX.format("tflite"),
    ".pb": "a TensorFlow graph; " + _TF2ONNX.format("inputs IN:0 --outputs OUT:0 --graphdef"),
}


def refuse_foreign(path: Path) -> None:
    """If this is a model of another framework, raise a ValueError that says how to convert it."""
    # Unlike pathlib, `os.path` does not raise on a name that is too long.
    if not os.path.exists(path):  # noqa: PTH110
        return
    if path.name == "saved_model.pb":
        raise ValueError(f"{path.parent}: {_SAVED_MODEL}")
    if (path / "saved_model.pb").is_file():
        raise ValueError(f"{path}: {_SAVED_MODEL}")
    if advice := FOREIGN.get(path.suffix.lower()):
        raise ValueError(f"{path}: {advice}")


def is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    except (zipfile.BadZipFile, OSError):
        return False


def hub_name_of(folder: Path) -> str:
    """Return the hub name that loads a folder which transformers or timm wrote."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        config = None
    if isinstance(config, dict) and "model_type" in config:
        return f"hf:{folder.resolve()}"
    if isinstance(config, dict) and "architecture" in config:
        return f"timm:local-dir:{folder.resolve()}"
    raise ValueError(
        f"{folder}: this folder has no config.json from save_pretrained or timm, so it is not a "
        "model; name a model file, or check that the model comes before the images"
    )
