from robostage.core.cli import PackageGroup

group = PackageGroup("pbrl", __name__, "Build preference pairs from rewards or from video.")
