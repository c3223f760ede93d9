#!/usr/bin/env python3
"""Another name for `robostage train inspect`."""

from robostage.train.commands.inspect import command

if __name__ == "__main__":
    command()
