"""Choosing another method or network keeps the earlier settings that the new class takes too.

The parser does that only for a class that is given as `--flag:keep`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import yaml

from semiseg.runs.settings import read_settings

NETWORKS = ("network", "cnn", "transformer")
_CLASS_FLAG = re.compile(rf"(--model(?:(?:\.init_args)?\.(?:{'|'.join(NETWORKS)}))?)(?:\.class_path)?")


def keeping_settings(words: Sequence[str]) -> list[str]:
    """Put `--flag:keep=CLASS` before each config or flag that names a class."""
    result: list[str] = []
    for word, following in pairwise([*words, ""]):
        flag, has_value, value = word.partition("=")
        value = value if has_value else following
        if flag in ("--config", "-c"):
            result += _keep_flags("--model", _read(value).get("model"))
        elif match := _CLASS_FLAG.fullmatch(flag):
            result += _keep_flags(match[1], value)
        result.append(word)
    return result


def _keep_flags(flag: str, value: object) -> Iterator[str]:
    if isinstance(value, str):
        is_class = value != "null" and re.fullmatch(r"[\w.]+", value) and not os.path.isfile(value)
        value = {"class_path": value} if is_class else _read(value)
    if isinstance(value, dict):
        if "class_path" in value:
            yield f"{flag}:keep={value['class_path']}"
        arguments = value.get("init_args", value)
        for name in NETWORKS if isinstance(arguments, dict) else ():
            yield from _keep_flags(f"{flag}.{name}", arguments.get(name))


def _read(file_or_text: str) -> dict[str, object]:
    """Return the settings of a file or of YAML text. What is wrong with them is for the parser to say."""
    if os.path.isfile(file_or_text):
        return read_settings(Path(file_or_text))
    try:
        settings = yaml.safe_load(file_or_text)
    except yaml.YAMLError:
        return {}
    return settings if isinstance(settings, dict) else {}
