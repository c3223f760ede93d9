"""The processors are lerobot's own, under the names by which it looks for them."""

from lerobot.policies.act.processor_act import make_act_pre_post_processors
from lerobot.policies.diffusion.processor_diffusion import make_diffusion_pre_post_processors
from lerobot.policies.smolvla.processor_smolvla import make_smolvla_pre_post_processors

make_act_speed_pre_post_processors = make_act_pre_post_processors
make_diffusion_speed_pre_post_processors = make_diffusion_pre_post_processors
make_smolvla_speed_pre_post_processors = make_smolvla_pre_post_processors
