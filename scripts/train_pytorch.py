#!/usr/bin/env python3
"""Another name for `robostage train run`."""

from robostage.train.commands.run import command

if __name__ == "__main__":
    command()
