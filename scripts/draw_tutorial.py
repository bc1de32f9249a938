"""Run the examples of docs/tutorial.md, and copy the images that they write into the manual.

python scripts/draw_tutorial.py
"""

import re
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
IMAGE_DIRECTORY = ROOT / "docs" / "images" / "tutorial"


def main() -> None:
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    with TemporaryDirectory() as directory, chdir(directory):
        (ROOT / "datasets").copy_into(directory)
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), {})
        for path in Path(directory).glob("*.png"):
            path.copy_into(IMAGE_DIRECTORY)


if __name__ == "__main__":
    main()
