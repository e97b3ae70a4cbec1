"""CRNN and CTPN, which find and read text."""

from caffelike import hooks
from caffelike.formats.kinds import LEARNED, LOSS, METRIC, PLAIN, declare

hooks.LAYER_MODULES += [f"{__name__}.layers"]
declare(PLAIN, "ContinuationIndicator Reverse Transpose")
declare(LEARNED, "Lstm")
declare(LOSS, "CtcLoss")
declare(METRIC, "LabelsequenceAccuracy")
