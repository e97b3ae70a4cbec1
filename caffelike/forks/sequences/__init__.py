"""CRNN and CTPN, which find and read text."""

from caffelike.formats.kinds import LEARNED, LOSS, METRIC, PLAIN, declare

declare(PLAIN, "ContinuationIndicator Reverse Transpose")
declare(LEARNED, "Lstm")
declare(LOSS, "CtcLoss")
declare(METRIC, "LabelsequenceAccuracy")
