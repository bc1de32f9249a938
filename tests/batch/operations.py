"""Simple operations whose expected outputs a test can compute directly."""

from dataclasses import dataclass

from cenn.batch import Outcome


@dataclass(frozen=True)
class Invert:
    white: int = 255
    output_types = ("pixels",)

    @property
    def settings(self):
        return {"--white": self.white}

    def __call__(self, page, output_type):
        image = page.pixels
        return Outcome(self.white - (image if image.ndim == 2 else image[..., 1]))
