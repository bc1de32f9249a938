"""The options that determine how a batch reads its inputs."""

from dataclasses import dataclass

from cenn.images import IntensityScale
from cenn.images.pixels import Range


@dataclass(frozen=True)
class ReadOptions:
    """The values of `--range`, `--channels` and `--temporal-denoise`."""

    value_range: Range | IntensityScale | None = None
    channels: tuple[int, ...] | None = None
    temporal_denoise: bool = False

    @property
    def settings(self) -> dict[str, object]:
        """The options by their command-line names, for `make_provenance`."""
        return {
            "--range": self.value_range,
            "--channels": self.channels,
            "--temporal-denoise": self.temporal_denoise,
        }
