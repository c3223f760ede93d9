#!/usr/bin/env python3
"""Another name for `robostage train norm-stats`."""

from robostage.train.commands.norm_stats import command

if __name__ == "__main__":
    command()
