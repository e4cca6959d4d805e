"""What every benchmark is told."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Settings:
    folder: Path  # For generated checkpoints, which are kept between runs.
    rounds: int
    small: bool
