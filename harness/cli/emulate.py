"""harness emulate"""

import click

from harness.npu.accelerators import Accelerator
from harness.virtual.emulation import emulate
from harness.virtual.spec import ABIS


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option("--abi", type=click.Choice(ABIS), default=ABIS[0], help="The kernel driver.")
@click.option("--accelerator", default="ethos-u65-256", metavar="NPU", help="The NPU.")
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="FAULT",
    help="Give the device a defect, such as hang or flipped-bit. Repeatable.",
)
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True)
def command(arguments: tuple[str, ...], abi: str, accelerator: str, faults: tuple[str, ...]) -> int:
    """Run COMMAND, unmodified, with an emulated /dev/ethosu0 or /dev/accel/accel0.

    \b
    harness emulate --abi nxp-2 -- ./my_driver_test model_vela.tflite
    """
    return emulate(arguments, abi, Accelerator.named(accelerator), faults)
