"""What the inspector is to look at. Importing this does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from robostage.core.settings import Settings, setting


@dataclass(frozen=True)
class InspectSettings(Settings):
    batch_size: int = setting(2, "Samples in a batch, in place of the config's.", at_least=1)
    num_batches: int = setting(1, "Batches to read.", at_least=1)
    skip_norm_stats: bool = setting(False, "Leave states and targets in the data's units.")
    inspect_sample: bool = setting(False, "Print one sample's shapes before and after the transforms.")
    shuffle: bool = setting(False, "Read in the trainer's order, and not from the first frame on.")
    device: str = setting("auto", "Where batches are moved to: auto or cpu.")
    tokenizer: str | None = setting(
        None, "PaliGemma's tokenizer.model, for a full-size config.", shown_default="the Hub's"
    )
    picture: Path | None = setting(None, "Save a picture of the first batch here, such as batch.png.")
    project_root: Path = setting(Path(), "Holds assets/. Nothing is written there.")
