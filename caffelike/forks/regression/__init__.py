"""WeightedEuclideanLoss, as BVLC's pull request 5894 has it."""

from dataclasses import replace

from caffelike.formats.kinds import LOSS, declare

declare(replace(LOSS, predictions=2), "WeightedEuclideanLoss")
