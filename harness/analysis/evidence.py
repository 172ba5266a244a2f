"""What a wrong output leaves behind: a picture for the report, and a reproducer beside it."""

from __future__ import annotations

import io
import math
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import yaml

from harness.analysis.diagnosis import Blame, Case, Diagnosis
from harness.config.farm import Vela
from harness.model import Mismatch
from harness.model.arrays import Array
from harness.npu.accelerators import Accelerator
from harness.results.check import Check

BY_DRIVER = "suites/driver/test_inference.py::test_outputs_equal_the_reference"
BY_DELEGATE = "suites/delegate/test_inference.py"
NEED_THE_TARGET = (Blame.TARGET, Blame.DELEGATE, Blame.UNKNOWN)
MOST_CELLS = 256
"""Along a side of a picture. More are merged, so that one wrong value still gets a pixel."""


def npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def picture(mismatch: Mismatch, title: str) -> bytes:
    """A PNG of the error's size by position and by channel. It shows none of the values."""
    from matplotlib.figure import Figure

    error = _errors(mismatch)
    figure = Figure((9, 3.6), dpi=100)
    figure.suptitle(title, parse_math=False)
    figure.subplots_adjust(0.07, 0.15, 0.98, 0.8, 0.2)
    places, channels = figure.subplots(1, 2)
    height, width, depth = error.shape
    image = places.imshow(
        _shrunk(error.max(axis=2)),
        cmap="Reds",
        vmin=0,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
    )
    figure.colorbar(image)
    places.set(title="Largest error at each position", xlabel="column", ylabel="row")
    counts = np.count_nonzero(error, axis=(0, 1))
    channels.stairs(counts, np.arange(depth + 1) - 0.5, fill=True, color="firebrick", linewidth=1)
    channels.set(title="Wrong values in each channel", xlabel="channel")
    for axes in (places, channels):
        axes.locator_params(integer=True, min_n_ticks=1, nbins=6)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _errors(mismatch: Mismatch) -> Array:
    """As rows, columns and channels, whatever the tensor's rank."""
    with np.errstate(invalid="ignore"):
        error = np.abs(mismatch.got.astype("float64") - mismatch.expected)
    error[~np.isfinite(error)] = error[np.isfinite(error)].max(initial=1)
    return np.asarray(error.reshape(-1, *(1, 1, *error.shape)[-2:]))


def _shrunk(image: Array) -> Array:
    for axis, size in enumerate(image.shape):
        starts = np.arange(0, size, math.ceil(size / MOST_CELLS))
        image = np.maximum.reduceat(image, starts, axis)
    return image


def write_reproducer(
    record: Check, case: Case, expected: Sequence[Array], found: Diagnosis
) -> Path:
    """A script, in a folder with the smallest model that shows the fault and its test vector."""
    model, inputs = case.model, case.inputs
    if found.finding:
        model, inputs, expected = found.finding.piece, found.finding.inputs, found.finding.expected
    parent = Path(record.run_folder, "reproducers")
    parent.mkdir(exist_ok=True)
    name = re.sub(r"[^\w.-]+", "-", record.name)[:100]
    folder = Path(tempfile.mkdtemp(prefix=name, dir=parent))
    (folder / "model.tflite").write_bytes(model.data)
    for side, arrays in (("input", inputs), ("output", expected)):
        for i, array in enumerate(arrays):
            np.save(folder / f"model.{side}{i}.npy", array)
    if found.blame in NEED_THE_TARGET or not case.model.accelerator:
        suite = BY_DELEGATE if record.suite == "delegate" else BY_DRIVER
        where = shlex.join(_same_target(record, case))
    else:
        (folder / "farm.yaml").write_text(_farm(case.model.accelerator, case.vela))
        suite, where = BY_DRIVER, '--farm "$here/farm.yaml"'
    if case.tolerance is not None:
        where += f" --tolerance {case.tolerance}"
    script = folder / "reproduce"
    command = f'harness run {suite} --model "$here/model.tflite" {where} "$@"'
    # The new run moves `latest`, through which this script may have been started.
    script.write_text(f'#!/bin/sh\nhere=$(cd "$(dirname "$0")" && pwd -P)\nexec {command}\n')
    script.chmod(0o755)
    return script


def _same_target(record: Check, case: Case) -> list[str]:
    if not case.on_emulator:
        return ["--board", record.board]
    return ["--kind", record.kind, "--target", "emulator"]


def _farm(accelerator: Accelerator, vela: Vela) -> str:
    """A fault that needs no board is reproduced by Vela's settings alone."""
    settings = msgspec.to_builtins(vela, enc_hook=lambda path: str(path.absolute()))
    kind = {"accelerator": accelerator.name, "vela": {k: v for k, v in settings.items() if v}}
    return yaml.safe_dump({"version": 1, "kinds": {"reproducer": kind}}, sort_keys=False)
