"""Commands for experiments."""

import click

from caffelike.cli.evaluate import evaluate
from caffelike.cli.predict import predict
from caffelike.cli.probes import gradcheck, inspect
from caffelike.cli.sweep import sweep
from caffelike.cli.zoo import zoo

COMMANDS: list[click.Command] = [zoo, sweep, evaluate, predict, gradcheck, inspect]
