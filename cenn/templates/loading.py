"""`load_template`: resolving a library name, a path or a chain, and detecting the file format."""

import difflib
import json
import os
from pathlib import Path

from cenn.errors import CennError, UsageError
from cenn.templates.importers import parse_celnn, parse_cnnsim
from cenn.templates.json_format import from_document
from cenn.templates.layered import LayeredTemplate
from cenn.templates.library import load_library_template, template_names
from cenn.templates.matcnn import is_matcnn, parse_matcnn
from cenn.templates.template import Chain, Template
from cenn.typing import StrPath

MAX_FILE_BYTES = 32 * 2**20


def load_template(source: StrPath) -> Template | LayeredTemplate | Chain:
    """Load a template or a chain from the library or from a file.

    Args:
        source: A library name, or the path of a cenn, MatCNN, CNNSim or celnn template file.
            Several of these, separated by commas, form a chain. A library name takes precedence
            over a file, so write "./edge" for a file named "edge".

    Returns:
        A `Template`, a `LayeredTemplate` or a `Chain`, according to `source`.

    Raises:
        CennError: If `source` names no template or file, or the file is invalid.

    Examples:
        >>> cenn.load_template("edge").B.shape
        (3, 3)
    """
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"source must be a name or a path, but got type {type(source).__name__}.")
    text = os.fspath(source)
    names = {name.lower(): name for name in template_names()}
    key = text.strip().lower().replace("-", "_")
    if isinstance(source, str) and key in names:
        return load_library_template(names[key])
    # Path.exists raises an error if a long chain exceeds the maximum file name length.
    if os.path.exists(text):  # noqa: PTH110
        return _load_file(Path(text))
    if "," in text:
        return make_chain(*(load_template(part.strip()) for part in text.split(",")))
    matches = difflib.get_close_matches(key, names) or [
        name for name in names if key and key in name
    ]
    hint = f"Did you mean {' or '.join(names[name] for name in matches[:3])}? " if matches else ""
    raise UsageError(
        f"No template or file is named {text!r}. {hint}Run `cenn templates` to list the templates."
    )


def make_chain(*templates: Template | LayeredTemplate | Chain, repeat: bool = False) -> Chain:
    """Return a chain that runs `templates` in sequence, until convergence if `repeat` is true."""
    steps = tuple(template for template in templates if not isinstance(template, LayeredTemplate))
    if len(steps) < len(templates):
        raise UsageError(
            "A template with coupled layers cannot be chained or repeated. Run it separately."
        )
    return Chain(steps, repeat)


def _load_file(path: Path) -> Template | LayeredTemplate | Chain:
    if path.suffix.lower() == ".safetensors":
        raise UsageError(
            f"Expected a template, but got the trained model {path}, which cannot be simulated or "
            "chained. Apply it alone, with `cenn run FILE` or cenn.transform_image."
        )
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise CennError(
                f"The path must be a regular file of at most {MAX_FILE_BYTES >> 20} MB."
            )
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
        if not text.lstrip().startswith(("{", "[")) and path.suffix.lower() != ".json":
            return parse_matcnn(text) if is_matcnn(text) else parse_cnnsim(text)
        document = json.loads(text, object_pairs_hook=_make_unique_dict)
        if not isinstance(document, dict):
            raise CennError(
                "The file must contain one JSON object with the fields A, B and z, "
                f"but got type {type(document).__name__}."
            )
        is_celnn = "feedback" in document or "control" in document
        return parse_celnn(document) if is_celnn else from_document(document)
    except json.JSONDecodeError as error:
        raise CennError(f"{path} is not valid JSON. {error}.") from None
    except (ValueError, RecursionError) as error:
        raise CennError(f"Cannot load {path}: {error}") from None


def _make_unique_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return the key-value `pairs` of a JSON object as a dictionary, rejecting duplicate keys."""
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise CennError(f"The field {name!r} is duplicated. Remove one occurrence.")
        fields[name] = value
    return fields
