#!/usr/bin/env python3
"""Another name for `robostage train ablate`."""

from robostage.train.commands.ablate import command

if __name__ == "__main__":
    command()
