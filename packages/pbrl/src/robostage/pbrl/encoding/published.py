"""Where each encoder's authors publish its weights. This imports no torch, so a missing file is refused at once."""

from dataclasses import dataclass
from pathlib import Path

from robostage.core.errors import RobostageError, SettingsError
from robostage.pbrl.settings import TIMM_PREFIX


@dataclass(frozen=True)
class PublishedWeights:
    encoder: str
    where: str
    hub_file: tuple[str, str] | None = None  # repository and file name
    section: str = "state_dict"  # the entry that holds the weights, in files that hold more
    prefix: str = ""  # what the image network's keys start with, after DataParallel's "module."

    @property
    def _remedy(self) -> str:
        return f"Get them from {self.where}, and name the file with --encoder-weights."

    def locate(self, given: str | Path | None) -> Path:
        """The file that the user gave, or else a download."""
        if given is not None:
            if not Path(given).expanduser().is_file():
                raise SettingsError(f"There is no file {given} with the weights of {self.encoder}.", self._remedy)
            return Path(given).expanduser()
        if self.hub_file is None:
            raise SettingsError(f"The weights of {self.encoder} are not downloaded automatically.", self._remedy)
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(*self.hub_file))
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            raise self.download_failed(error) from error

    def download_failed(self, error: Exception) -> RobostageError:
        problem = f"The weights of {self.encoder} could not be downloaded ({type(error).__name__})."
        return RobostageError(problem, f"{self._remedy} Or choose another --feature-extractor.")


def _on_hub(encoder: str, repository: str, file: str, **layout: str) -> PublishedWeights:
    return PublishedWeights(encoder, f"https://huggingface.co/{repository} ({file})", (repository, file), **layout)


_VIP_FILE = "https://pytorch.s3.amazonaws.com/models/rl/vip/model.pt (non-commercial licence)"
NAMED_WEIGHTS = (
    _on_hub("imagenet_resnet18", "timm/resnet18.tv_in1k", "model.safetensors"),
    _on_hub("r3m_resnet18", "surajnair/r3m-18", "pytorch_model.bin", section="r3m", prefix="convnet."),
    PublishedWeights("vip_resnet50", _VIP_FILE, section="vip", prefix="convnet."),
    _on_hub("liv_resnet50", "jasonyma/LIV", "model.pt", section="liv", prefix="model.visual."),
)


def published_weights(encoder: str) -> PublishedWeights:
    of_timm = PublishedWeights(encoder, f"https://huggingface.co/timm/{encoder.removeprefix(TIMM_PREFIX)}")
    return next((weights for weights in NAMED_WEIGHTS if weights.encoder == encoder), of_timm)
