from robostage.core.cli import PackageGroup

group = PackageGroup("preprocess", __name__, "Turn demonstrations into a Ctrl-World dataset.")
