"""`robostage preprocess run` under its established name. It also runs under `accelerate launch`."""

from robostage.preprocess.commands.run import command

if __name__ == "__main__":
    command()
