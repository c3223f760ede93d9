"""Finding the VAE's weights, in a folder or on the Hub. This imports no torch, so a wrong path is refused at once."""

import re
from pathlib import Path

from robostage.core.errors import RobostageError
from robostage.core.files import read_json, refuse_lfs_pointer
from robostage.preprocess.settings import HUB_SVD, LOCAL_SVD, STAND_IN

WEIGHTS = "diffusion_pytorch_model.safetensors"
WEIGHT_FILES = {WEIGHTS: None, "diffusion_pytorch_model.fp16.safetensors": "fp16"}  # each with diffusers' variant
REMEDY = f"Run `hf download {HUB_SVD} --include 'vae/*' --local-dir {LOCAL_SVD}`, and give that as --svd-path."
SHRINK = 8
_CLASS = "AutoencoderKLTemporalDecoder"


def find_vae(svd_path: str | Path | None) -> tuple[str, Path | None]:
    """The --svd-path to record, and the file of weights. The stand-in has no file."""
    name = str(svd_path or (LOCAL_SVD if Path(LOCAL_SVD).is_dir() else HUB_SVD))
    if name == STAND_IN:
        return name, None
    path = Path(name).expanduser()
    if path.exists():
        return str(path.absolute()), _weights_in(path / "vae" if (path / "vae").is_dir() else path)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.is_dir():
        return name, _weights_in(_download(name))
    raise RobostageError(f"--svd-path {name} does not exist.", REMEDY)


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "vae/config.json")
        return Path(hf_hub_download(repository, f"vae/{WEIGHTS}")).parent
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RobostageError(
            f"{repository} is not a folder here, and the Hugging Face Hub did not give its VAE: {reason}\n",
            "Check the name and the network, log in with `hf auth login` if the model asks for it, or give a "
            f"downloaded copy as --svd-path. For a trial without weights, give --svd-path {STAND_IN}.",
        ) from error


def _weights_in(folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise RobostageError(f"{folder} is not a folder with a VAE: there is no vae/config.json in it.", REMEDY)
    config = read_json(folder / "config.json")
    kind = config.get("_class_name") if isinstance(config, dict) else None
    if kind != _CLASS:
        raise RobostageError(f"{folder / 'config.json'} describes {kind or 'no model'}, not {_CLASS}.", REMEDY)
    if config.get("latent_channels", 4) != 4 or 2 ** (len(config.get("block_out_channels", ())) - 1) != SHRINK:
        raise RobostageError(f"The VAE in {folder} does not give 4 channels at an eighth of the size.", REMEDY)
    for file in (folder / name for name in WEIGHT_FILES):
        if file.is_file():
            refuse_lfs_pointer(file)
            return file
    raise RobostageError(f"{folder} has the VAE's config and no weights: {WEIGHTS} is missing.", REMEDY)
