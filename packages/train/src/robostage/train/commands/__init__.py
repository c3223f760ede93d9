from robostage.core.cli import PackageGroup

group = PackageGroup("train", __name__, "Train, evaluate and serve PI0.5 at a commanded speed.")
