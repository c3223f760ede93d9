from robostage.core.cli import PackageGroup

group = PackageGroup("sim", __name__, "Record scripted demonstrations in the simulator.")
