"""A run's `settings.json` and `metrics.json`, which people may have edited."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gradloom.cli.settings import RunSettings
from gradloom.data import Encoding, cells
from gradloom.formats.files import write_atomically

FORMAT_VERSION = 1
SETTINGS, METRICS = "settings.json", "metrics.json"


@dataclass
class Saved:
    settings: RunSettings
    encoding: Encoding
    fingerprint: str | None  # of the data


@dataclass
class _StoredHistory:
    loss: list[float]


@dataclass
class Results:
    """The part of the metrics that commands read."""

    history: _StoredHistory | None = None
    weights_checksum: str | None = None


def write_json(path: Path, contents: Any) -> None:
    write_atomically(path, json.dumps(contents, indent=2).encode() + b"\n")


def save_settings(folder: Path, saved: Saved) -> None:
    write_json(folder / SETTINGS, {"version": FORMAT_VERSION, **dataclasses.asdict(saved)})


def record_in(folder: Path) -> Path:
    return folder / (SETTINGS if (folder / SETTINGS).exists() else METRICS)


def read_own(path: Path, remedy: str) -> dict[str, Any]:
    """Other programs write files of the same names."""
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        is_own = isinstance(contents["settings"], dict) and "model" in contents | contents["settings"]
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}: was not written by gradloom train, or is damaged ({error}); {remedy}"
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        is_own = False
    if not is_own:
        raise ValueError(f"{path}: was not written by gradloom train, or is damaged; {remedy}")
    return contents


def load_results(folder: Path) -> Results:
    path = folder / METRICS
    if not path.exists():
        return Results()
    try:
        return msgspec.convert(read_own(path, "mend or remove it"), Results)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}: is damaged ({error}); mend or remove it") from None


def load_settings(folder: Path) -> Saved:
    path = record_in(folder)
    remedy = "pass the --out folder of gradloom train"
    if not path.is_file():
        raise FileNotFoundError(f"{folder}: holds no run; {remedy}")
    contents = read_own(path, remedy)
    if path.name == METRICS:  # a run with no settings.json is of MNIST's kind
        contents = {
            "settings": {"model": contents.get("model"), **contents["settings"]},
            "encoding": dataclasses.asdict(Encoding.of_mnist()),
            "fingerprint": None,
        }
    elif contents.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{path}: has version {contents.get('version')!r}, and this release reads {FORMAT_VERSION}; "
            "upgrade Gradloom, or mend the file"
        )
    contents["settings"].setdefault("header", True)  # a run that has no such setting took a row for one
    try:
        saved = msgspec.convert(contents, Saved)
        for part in ("settings", "encoding"):
            if unknown := contents[part].keys() - vars(getattr(saved, part)):
                raise ValueError(f"`$.{part}` has the unknown name {min(unknown)!r}")
        saved.encoding.decimal = saved.encoding.decimal or saved.settings.decimal
        _check_encoding(saved.encoding)
        saved.settings.server()
    except (msgspec.ValidationError, ValueError, TypeError) as error:
        raise ValueError(f"{path}: is damaged ({error}); mend it, or train again") from None
    return saved


def _check_encoding(encoding: Encoding) -> None:
    """What its types cannot say."""
    shape, columns, outputs = encoding.shape, encoding.columns, len(encoding.target_mean)
    means = [shape[0]] if len(shape) == 1 else [0, 1]  # pixels have none
    numbers = [*encoding.mean, *encoding.target_mean, *encoding.target_offset]
    classes = encoding.classes
    holds = {
        "sizes above 0 in `shape`": min(shape, default=0) > 0,
        "a `shape` that counts the `columns`": not columns or shape == [len(columns)],
        "null, or different texts, for each of the `columns`": all(
            own is None or 0 < len(own) == len(set(own)) for own in columns.values()
        ),
        "a `mean` and a `scale` for each input": (
            len(encoding.mean) in means and len(encoding.scale) == len(encoding.mean)
        ),
        "either two or more different `classes` or a `target_mean`": (
            outputs > 0 if classes is None else not outputs and 1 < len(classes) == len(set(classes))
        ),
        "a `target_scale` for each `target_mean`": len(encoding.target_scale) == outputs,
        "a `target_offset` for each `target_mean`, or none": len(encoding.target_offset) in (0, outputs),
        "finite means and offsets": all(map(math.isfinite, numbers)),
        "finite scales above 0": all(0 < x < math.inf for x in (*encoding.scale, *encoding.target_scale)),
        "'.', ',' or null as `decimal`": not columns or encoding.decimal in (None, *cells.MARKS),
    }
    for expectation, is_met in holds.items():
        if not is_met:
            raise ValueError(f"Expected {expectation} - at `$.encoding`")
