"""Telling the user of `peer` and `nameserver` which lines of the config count for nothing."""

import click

from mobistream.config import Config, Home


def checked_config() -> Config:
    config = Home().stored_config().usable()
    for fault in config.faults:
        click.echo(f"Warning: ignored {fault}", err=True)
    return config
