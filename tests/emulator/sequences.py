"""Random sequences of operations that read, repeat and overwrite each other's results."""

import numpy as np

from harness.emulator.operations import (
    BRICK,
    Convolution,
    Copy,
    Elementwise,
    Encoded,
    FeatureMap,
    Lookup,
    Operand,
    Operator,
    Output,
    Pooling,
    Reduction,
    Rounding,
    Scale,
    Tile,
    Window,
)

REGION_BYTES = 1 << 14
TYPES = ["i1", "i1", "i1", "u1", "i2", "i2", "i4"]
WINDOWS = [
    *[Window()] * 3,
    Window((3, 3), before=(1, 1), after=(1, 1)),
    Window((1, 2), after=(0, 1)),
    Window((3, 1), dilation=(2, 1), before=(2, 0), after=(2, 0)),
]
"""Each keeps its input's size."""


def weights(seed, shape):
    return np.random.default_rng(seed).integers(-255, 256, shape, np.int16)


def channel_scales(seed, depth, shift):
    ranges = (-3000, 3000), (1 << 30, 1 << 31), (shift, shift + 3)
    return np.array([np.random.default_rng(seed).integers(*ends, depth) for ends in ranges])


def table(seed):
    return np.random.default_rng(seed).integers(0, 128, 256, np.int8)


def moved(fm, distance):
    return fm._replace(tiles=tuple(tile._replace(base=tile.base + distance) for tile in fm.tiles))


def writing(operation, ofm):
    return operation._replace(output=operation.output._replace(ofm=ofm))


class Sequence:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.operations, self.results = [], []

    def grow(self):
        kinds = [self.slices, self.repeats, self.elementwise] * 2 + [self.pooling, self.copy]
        for _ in range(self.random.randint(2, 7)):
            for operation in self.pick(kinds)():
                self.operations.append(operation)
                if not isinstance(operation, Copy):
                    self.results.append(operation.output.ofm)
        return self.operations

    def slices(self):
        """Convolutions of one input, each making the channels after those of the last."""
        first, count = self.convolution(), self.random.randint(1, 3)
        ofm = first.output.ofm
        bricks, rest = divmod(ofm.shape[2], BRICK)
        step = bricks * ofm.stride_brick + rest * ofm.dtype.itemsize
        for seed in range(count):
            other = first.weights._replace(arguments=(seed, first.weights.arguments[1]))
            yield writing(first, moved(ofm, seed * step))._replace(weights=other)

    def repeats(self):
        """One layer at evenly spaced addresses, as a recurrent network's time steps are."""
        first = self.convolution()
        ifm, ofm = first.ifm, first.output.ofm
        reads, writes = (self.pick([0, fm.stride_y, fm.nbytes]) for fm in (ifm, ofm))
        for index in self.random.sample(range(3), 3):
            yield writing(first, moved(ofm, index * writes))._replace(ifm=moved(ifm, index * reads))

    def elementwise(self):
        first, operator = self.source(), self.pick(list(Operator))
        alike = [fm for fm in self.results if fm.shape == first.shape]
        second = self.pick([self.pick([first, *alike]), self.random.randint(-300, 300)])
        sources = [first] if operator in (Operator.ABS, Operator.CLZ) else [first, second]
        narrow = all(isinstance(each, int) or each.dtype.itemsize < 4 for each in sources)
        scales = narrow and operator in (Operator.ADD, Operator.SUB)
        operands = tuple(Operand(each, self.scale() if scales else Scale()) for each in sources)
        rounding = self.pick(list(Rounding))
        yield Elementwise(operator, operands, self.output(first.shape), rounding)

    def pooling(self):
        ifm, reduction = self.source(), self.pick(list(Reduction))
        depth = 1 if reduction is Reduction.CHANNEL_SUM else ifm.shape[2]
        yield Pooling(ifm, self.pick(WINDOWS), reduction, self.output((*ifm.shape[:2], depth)))

    def copy(self):
        shape = 1, 1, self.pick([3, 16, 256])
        yield Copy(*(FeatureMap.dense(1, self.address(), shape) for _ in range(2)))

    def convolution(self):
        ifm, window = self.source(widest=2), self.pick(WINDOWS)
        depthwise = self.random.random() < 0.25
        depth = ifm.shape[2] if depthwise else self.pick([1, 4, 16, 20])
        shape = depth, *window.taps, 1 if depthwise else ifm.shape[2]
        channels = Encoded((), channel_scales, (self.pick([0, 1]), depth, self.pick([33, 39, 46])))
        output = self.output((*ifm.shape[:2], depth))._replace(channels=channels)
        return Convolution(ifm, window, Encoded((), weights, (0, shape)), output, depthwise)

    def source(self, widest=4):
        """Mostly a recent result, or one of its pixels."""
        recent = [fm for fm in self.results[-4:] if fm.dtype.itemsize <= widest]
        if not recent or self.random.random() < 0.2:
            shape = *self.pick([(1, 1), (3, 1), (2, 3), (6, 6)]), self.pick([1, 4, 20])
            return self.new_map(shape, self.pick(TYPES[:-1]), self.pick([0, 1, 1, 1]))
        fm = self.pick(recent)
        return self.pick([fm, fm, fm.one_tile(fm.tiles[0].base, 1, 1)])

    def output(self, shape):
        ofm = self.new_map(shape, self.pick(TYPES), self.pick([1, 2]))
        clamp = self.pick([None, None, (ofm.zero_point, 127), (3, 90)])
        lookup = self.pick([None, None, None, Lookup(Encoded((), table, (0,)), -128)])
        return Output(ofm, self.scale(), clamp=clamp, lookup=lookup)

    def new_map(self, shape, dtype, region):
        """Plain, with room for more channels, in bricks, or as a rolling buffer."""
        fm = FeatureMap.dense(region, base := self.address(), shape, dtype, self.pick([0, 0, 5]))
        (height, width, depth), brick = shape, fm.stride_brick
        roomy = fm._replace(stride_x=3 * fm.stride_x, stride_y=3 * fm.stride_y)
        row = brick * width * -(-depth // BRICK)
        bricks = fm._replace(stride_x=brick, stride_brick=brick * width, stride_y=row)
        last_row = Tile(0, 0, 1, width, base + (height - 1) * fm.stride_y)
        rolling = fm._replace(tiles=(last_row, Tile(1, 0, height - 1, width, base)))
        return self.pick([fm, fm, roomy, bricks, rolling if height > 1 else fm])

    def address(self):
        return 256 * self.random.randrange(6) + self.pick([0, 0, 16])

    def scale(self):
        multiplier = self.pick([1 << 30, self.random.randrange(1 << 30, 1 << 31)])
        shift = self.pick([self.random.randrange(28, 42), self.random.randrange(64)])
        return self.pick([Scale(), Scale(multiplier, shift, self.pick(list(Rounding)))])
