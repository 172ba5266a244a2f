"""Joins the slices of channels that Vela cuts a convolution into."""

import numpy as np

from harness.emulator.addressing import may_overlap_itself
from harness.emulator.convolution import Layer
from harness.emulator.operations import BRICK, FeatureMap
from harness.emulator.stage import Stage

ENOUGH_WEIGHTS = 1 << 20
"""A product this large gains nothing from growing."""


def joined_slices(first: Layer, second: Layer) -> Layer | None:
    """One layer that does the work of both, if the second makes the channels that follow."""
    one, other = first.stage, second.stage
    if not (first.depthwise or first.ifm == second.ifm):
        return None
    ofm = _deepened(one.output.ofm, other.output.ofm)
    ifm = _deepened(first.ifm, second.ifm) if first.depthwise else first.ifm
    if (
        not (ofm and ifm and one.output.channels and other.output.channels)
        or (first.window, first.depthwise) != (second.window, second.depthwise)
        or first.weights.size >= ENOUGH_WEIGHTS
        or one.table is not other.table
        or one.output.rearranges
        or one.output._replace(ofm=other.output.ofm, channels=other.output.channels) != other.output
        or may_overlap_itself(ofm)  # Then the second slice must be written after the first.
    ):
        return None
    scale = one.scale._replace(
        bias=np.append(one.scale.bias, other.scale.bias),
        multiplier=np.append(one.scale.multiplier, other.scale.multiplier),
        shift=np.append(one.scale.shift, other.scale.shift),
    )
    stage = Stage(one.output._replace(ofm=ofm), scale, one.table)
    weights = np.vstack([first.weights, second.weights])
    return Layer(ifm, first.window, weights, first.depthwise, stage)


def _deepened(first: FeatureMap, second: FeatureMap) -> FeatureMap | None:
    height, width, depth = first.shape
    bricks, rest = divmod(depth, BRICK)
    if rest and first.stride_brick != BRICK * first.dtype.itemsize:
        return None
    step = bricks * first.stride_brick + rest * first.dtype.itemsize
    tiles = tuple(tile._replace(base=tile.base + step) for tile in first.tiles)
    if second != first._replace(shape=(height, width, second.shape[2]), tiles=tiles):
        return None
    return first._replace(shape=(height, width, depth + second.shape[2]))
