"""Loading templates from the library and from files."""

from cenn.templates.library import load_families, template_names
from cenn.templates.loading import load_template

__all__ = ["load_families", "load_template", "template_names"]
