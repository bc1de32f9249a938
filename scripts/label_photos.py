"""Label directories of images with the teacher model. Run it again to resume.

python scripts/label_photos.py BSDS500 PHOTOS... -o LABELS

The first run trains the teacher's head on BSDS500, and saves it in LABELS.
"""

import argparse
import hashlib
import math
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import track
from safetensors.numpy import save_file
from training.teacher import Backbone, Head, train_head

from cenn import CennError, read_image, score_edges
from cenn.files.atomic import atomic_path
from cenn.images import to_rgb_image
from cenn.images.discovery import is_image_file, walk_files
from cenn.images.pixels import from_unit_range
from cenn.typing import Array
from deep.cellular.examples import Examples

MAX_PIXELS = 481 * 321
MIN_SIZE = 160
HEAD_STEP_COUNT = 4000
AUGMENTATIONS = ((1.0, False), (1.0, True), (0.75, False), (1.2, True))  # (zoom, mirrored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bsds500")
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    backbone, head_path = Backbone(), arguments.output / "teacher" / "head.safetensors"
    if not head_path.exists():
        train_teacher_head(backbone, arguments.bsds500).save(head_path)
    head = Head.load(head_path)

    # Images are processed in order of content digest, so any prefix is an unbiased sample.
    paths = (
        path
        for directory in arguments.photos
        for path in walk_files(directory)
        if is_image_file(path)
    )
    paths_by_digest = {hashlib.sha256(path.read_bytes()).hexdigest()[:16]: path for path in paths}
    for digest, path in track(sorted(paths_by_digest.items()), "Labelling"):
        if not (output := arguments.output / f"{digest}.safetensors").exists():
            try:
                label_image(path, backbone, head, output)
            except CennError as error:
                print(f"Skipped {path}: {error}")


def train_teacher_head(backbone: Backbone, bsds500: str) -> Head:
    examples = Examples.read(bsds500, bsds500)
    views, targets = [], []
    for example in track(examples.training, "Extracting features"):
        for zoom, mirrored in AUGMENTATIONS:
            augmented = example[:, ::-1] if mirrored else example
            views.append(backbone(resize_image(augmented[..., :3], zoom)))
            targets.append(resize_image(augmented[..., 3] / np.float32(255), zoom))
    head = train_head(views, targets, HEAD_STEP_COUNT)
    images, ground_truths, _ = zip(*examples.validation, strict=True)
    maps = [
        head.predict_labels(backbone(image))[0][: image.shape[0], : image.shape[1]]
        for image in images
    ]
    ods = score_edges(maps, ground_truths, nms=True, invert=False).ods
    print(f"The teacher's ODS on {len(maps)} held-out images is {ods:.3f}.", flush=True)
    return head


def label_image(path: Path, backbone: Backbone, head: Head, output: Path) -> None:
    """Save the image at `path` to `output`, with its outlines as channel 3 and its features."""
    image = from_unit_range(to_rgb_image(read_image(path)), np.uint8)
    image = resize_image(image, min(math.sqrt(3 * MAX_PIXELS / image.size), 1))
    if min(image.shape[:2]) < MIN_SIZE:
        raise CennError(
            f"width and height must be at least {MIN_SIZE} pixels after downsampling, "
            f"but got {image.shape[1]}×{image.shape[0]}."
        )
    # Crop to a multiple of the feature stride.
    height, width = (length - length % 16 for length in image.shape[:2])
    image = image[:height, :width]
    probabilities, features = head.predict_labels(backbone(image))
    # Most probabilities are below 1/255. Dithering preserves their mean in uint8.
    dither = np.random.default_rng(0).random((height, width))
    outlines = (255 * probabilities[:height, :width] + dither).astype(np.uint8)
    tensors = {
        "example": np.dstack([image, outlines]),
        "features": features[: height // 16, : width // 16].astype(np.float16, order="C"),
    }
    with atomic_path(output) as temporary_path:
        save_file(tensors, temporary_path)


def resize_image(image: Array, zoom: float) -> Array:
    size = [max(round(length * zoom), 1) for length in image.shape[1::-1]]
    method = Image.Resampling.LANCZOS if image.ndim == 3 else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(np.ascontiguousarray(image)).resize(size, method))


if __name__ == "__main__":
    main()
