"""The preference stage's part of `robostage doctor`."""

from collections.abc import Iterator

from robostage.core.doctor.check import Check
from robostage.core.doctor.hub import check_hub_file
from robostage.pbrl.encoding.published import NAMED_WEIGHTS
from robostage.pbrl.settings import OBJECT_MODEL


def model_checks() -> Iterator[Check]:
    files = {"timm:resnet18.a1_in1k": ("timm/resnet18.a1_in1k", "model.safetensors")}
    files |= {weights.encoder: weights.hub_file for weights in NAMED_WEIGHTS if weights.hub_file}
    for name, (repository, file) in files.items():
        yield check_hub_file(f"Encoder {name}", repository, file, "Or give its file as --encoder-weights.")
    yield check_hub_file("DINOv2", f"timm/{OBJECT_MODEL}", "model.safetensors", "Only --scorer learned needs it.")
