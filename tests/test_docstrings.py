"""Every public callable documents its parameters and its result, and its examples pass."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import cenn
import deep
from tests.test_public_api import PACKAGES

EXAMPLE_NAMESPACE = {"cenn": cenn, "deep": deep, "np": np}
PUBLIC_CALLABLES = {
    f"{package}.{name}": value
    for package in PACKAGES
    for name in importlib.import_module(package).__all__
    if callable(value := getattr(importlib.import_module(package), name))
}


def get_parameter_names(function):
    """Return the parameters of `function`, or of a class's constructor, except `self`."""
    if inspect.isclass(function):
        if issubclass(function, Exception) or getattr(function, "_is_protocol", False):
            return set()
        if issubclass(function, deep.Layer):  # `Layer.__new__` accepts anything.
            return get_parameter_names(function.__init__) - {"args", "kwargs"}
    return inspect.signature(function).parameters.keys() - {"self"}


def find_section_names(docstring):
    """Return the names of the entries under `Args:` and `Attributes:` in `docstring`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", docstring, re.M)
    entries = re.findall(r"^ {4}([\w*][\w*, ]*):", "\n".join(sections), re.M)
    return set(re.findall(r"\w+", " ".join(entries)))


def find_omissions(function):
    """Return the parameters that the docstring omits, and "Returns" if it omits the result."""
    docstring = inspect.cleandoc(function.__doc__ or "")
    omissions = get_parameter_names(function) - find_section_names(docstring)
    if inspect.isclass(function):
        return omissions if docstring else {"docstring"}
    has_result = inspect.signature(function).return_annotation is not None
    if has_result and not re.search(r"\A(Return|Yield) |^(Returns|Yields):", docstring, re.M):
        omissions.add("Returns")
    return omissions


def iter_method_omissions(cls):
    """Yield "method.parameter" if neither a method nor one that it overrides names a parameter."""
    for name, method in inspect.getmembers(cls):
        is_method = inspect.isfunction(method) or inspect.ismethod(method)
        if name.startswith("_") or not is_method:
            continue
        docstrings = [getattr(base, name).__doc__ for base in cls.__mro__ if name in vars(base)]
        text = "\n\n".join(map(inspect.cleandoc, filter(None, docstrings)))
        named = find_section_names(text) | set(re.findall(r"`(\w+)[`=]", text))
        yield from (f"{name}.{parameter}" for parameter in get_parameter_names(method) - named)


def test_public_callables_document_their_parameters_and_results():
    omissions = {name: find_omissions(value) for name, value in PUBLIC_CALLABLES.items()}
    assert {name: names for name, names in omissions.items() if names} == {}


def test_public_methods_name_their_parameters():
    classes = {name: value for name, value in PUBLIC_CALLABLES.items() if inspect.isclass(value)}
    omissions = {name: sorted(iter_method_omissions(cls)) for name, cls in classes.items()}
    assert {name: names for name, names in omissions.items() if names} == {}


def test_omissions_are_detected():
    def scale_values(values, factor, offset, *extra) -> list:
        """Multiply by `factor`.

        Args:
            values, *extra: The description continues on the next line, with the word
                offset: which is not an entry.
        """

    assert find_omissions(scale_values) == {"factor", "offset", "Returns"}


DOCSTRINGS_WITH_EXAMPLES = {
    value.__qualname__: value.__doc__
    for value in PUBLIC_CALLABLES.values()
    if ">>>" in (value.__doc__ or "")
}


@pytest.mark.parametrize("name", DOCSTRINGS_WITH_EXAMPLES)
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = DOCSTRINGS_WITH_EXAMPLES[name]
    examples = doctest.DocTestParser().get_doctest(docstring, EXAMPLE_NAMESPACE, name, None, 0)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted and not results.failed
