"""The preference stage's part of `robostage doctor`."""

from collections.abc import Iterator

from robostage.core.doctor.check import Check
from robostage.core.doctor.hub import check_hub_file
from robostage.pbrl.encoders import hub_files


def model_checks() -> Iterator[Check]:
    files = {"timm:resnet18.a1_in1k": ("timm/resnet18.a1_in1k", "model.safetensors"), **hub_files()}
    for name, (repository, file) in files.items():
        yield check_hub_file(f"Encoder {name}", repository, file, "Or give its file as --encoder-weights.")
