import importlib
import inspect
import subprocess
import sys
import typing

import pytest

PACKAGES = [
    "cenn",
    "cenn.edges",
    "cenn.hardware",
    "cenn.images",
    "cenn.learning",
    "cenn.network",
    "cenn.regions",
    "cenn.scoring",
    "deep",
    "deep.export",
    "deep.jobs.classification",
    "deep.jobs.forecasting",
]


def iterate_annotated_objects(module):
    """Yield the public functions and classes of `module`, and those classes' methods."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isroutine(value):
            yield value
        if inspect.isclass(value):
            for _, member in inspect.getmembers(value):
                function = member.fget if isinstance(member, property) else member
                if inspect.isfunction(function) or inspect.ismethod(function):
                    yield function


@pytest.mark.parametrize("package", PACKAGES)
def test_type_hints_resolve_for_every_public_name(package):
    objects = list(iterate_annotated_objects(importlib.import_module(package)))
    assert any([typing.get_type_hints(value) for value in objects])  # noqa: C419 (evaluate all)


def test_type_hints_import_no_optional_dependency():
    program = (
        "import sys, typing, cenn\n"
        "for name in 'detect_edges', 'read_image', 'simulate', 'to_cells', 'plot_transient':\n"
        "    typing.get_type_hints(getattr(cenn, name))\n"
        "print(*{'dask', 'matplotlib', 'zarr'} & sys.modules.keys())"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stdout.strip()) == (0, ""), process.stderr
