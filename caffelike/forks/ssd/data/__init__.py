"""SSD's images with boxes: their files, their records and their augmentation.

A box is (left, top, right, bottom), as shares of its image's width and height. Boxes are worked
out in single precision and in the fork's order, since a last bit can move a crop by a pixel.
"""
