"""Lookup of edge models by name or file path."""

import os
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

from cenn.edges.model import EdgeModel
from cenn.errors import UsageError
from cenn.typing import StrPath

if TYPE_CHECKING:
    from cenn.templates.template import Chain, Template

type ModelLike = StrPath | Template | Chain | EdgeModel

DEFAULT_MODEL = "multilayer"
MODEL_DIRECTORY = Path(__file__).with_name("models")


def model_names() -> list[str]:
    """Return the names of the bundled models."""
    return ["classic", *_find_bundled_models()]


def load_model(model: ModelLike = DEFAULT_MODEL) -> EdgeModel:
    """Load an edge model. A file is cached until it changes.

    Args:
        model: A name from `model_names`, or a template (.json) or network (.safetensors) file. A
            `Template` or a `Chain` is wrapped in a model whose black output cells are the edges,
            and an `EdgeModel` is returned unchanged.

    Returns:
        The model.

    Raises:
        CennError: If `model` names no model or file, or the file is invalid.
    """
    if not isinstance(model, str | os.PathLike):
        is_model = isinstance(model, EdgeModel) and not isinstance(model, type)
        return cast(EdgeModel, model) if is_model else _wrap_template(model)
    if (path := get_model_path(model)) is None:
        return _load_classic_model()
    if not path.is_file():
        raise UsageError(
            f"There is no model or file named {os.fspath(model)!r}. "
            f"model must be a file path or one of {', '.join(model_names())}."
        )
    file_stat = path.stat()
    return _load_file(path.absolute(), (file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size))


def get_model_path(model: StrPath) -> Path | None:
    """Return the file path of `model`, or None for "classic", which is a library template."""
    if model == "classic":
        return None
    return _find_bundled_models().get(model, Path(model)) if isinstance(model, str) else Path(model)


@cache
def _find_bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(MODEL_DIRECTORY.glob("[!.]*.*"))}


# Each model type is imported on demand, since importing kernels dominates the start-up time.
# `version` is only a cache key.
@lru_cache(maxsize=8)
def _load_file(path: Path, version: tuple[int, ...]) -> EdgeModel:
    if path.suffix.lower() == ".safetensors":
        from cenn.network import load_network

        network = load_network(path)
        network.validate_edge_model()
        return network
    from cenn.edges.learned import load_learned_model

    return load_learned_model(path) or _load_template(path)


@cache
def _load_classic_model() -> EdgeModel:
    return _load_template("edge_grey")


def _load_template(name: str | Path) -> EdgeModel:
    from cenn.templates import load_template

    return _wrap_template(load_template(name))


def _wrap_template(template: object) -> EdgeModel:
    from cenn.edges.template_model import TemplateModel
    from cenn.templates.template import Chain, Template

    if not isinstance(template, Template | Chain):
        raise UsageError(
            "model must be a model name, a file path, a single-layer Template, a Chain, or an "
            "object with strength, reach, alignment and threshold, but got a value of type "
            f"{type(template).__name__}."
        )
    return TemplateModel(template)
