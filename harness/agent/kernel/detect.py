"""Find a board's NPU, and tell which driver is behind it."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import os
import queue
import threading
from typing import TYPE_CHECKING

from harness.agent.files import text_of
from harness.agent.kernel import abis, binding, drm
from harness.agent.kernel.device import UNTOUCHED, KernelDevice
from harness.agent.kernel.structs import Refused
from harness.errors import AccessError, DriverError, Hang
from harness.npu.interfaces import Feature

if TYPE_CHECKING:
    from harness.agent.kernel.drm_npu import DrmNpu


def open_npu(
    root: str = "/", node: str | None = None, abi: str | None = None, timeout: float = 60
) -> KernelDevice | binding.BindingDevice | DrmNpu:
    """`node` is a path on the board, such as /dev/ethosu1. `timeout` limits the opening."""
    path = os.path.join(root, node.lstrip("/")) if node else _find_node(root, abi, timeout)
    if abi == drm.ABI or (not abi and os.path.basename(path).startswith("accel")):
        from harness.agent.kernel.drm_npu import DrmNpu

        return DrmNpu(_open(path, timeout), root)
    _check_processor(root, booted=False)
    with contextlib.ExitStack() as undo:
        fd = _open(path, timeout)  # For the binding too, whose own open has no time limit.
        undo.callback(os.close, fd)
        _check_processor(root, booted=True)
        if importlib.util.find_spec(binding.MODULE):
            return binding.BindingDevice(_import_binding(), path)
        device = KernelDevice(fd, abis.ABIS[abi] if abi else detect(fd, root))
        undo.pop_all()
        return device


def detect(fd: int, root: str) -> abis.Abi:
    """Ask what is safest first. A probe that a kernel doesn't know leaves a line in its log."""
    on_nxp = abis.NXP_SOC in text_of(root, abis.DEVICE_TREE)
    version = text_of(root, abis.MODULE_VERSION).partition(".")[0]
    major = int(version) if version.isdigit() else None
    if major is None and not on_nxp:
        major = _major_version(fd)
    if major is not None:
        if f"arm-{major}.0.0" not in abis.ABIS:
            raise DriverError(
                f"version {major} of Arm's kernel driver can be reached only through its "
                f'{binding.MODULE} binding. Install or deploy that, or name an "abi" to try'
            )
        return abis.ABIS[f"arm-{major}.0.0"]
    if _takes_inferences_of(abis.NXP_2, fd):
        return abis.NXP_2
    if on_nxp:
        return abis.NXP_1
    # Arm's driver from before it had a version.
    traits = abis.ARM_1.traits
    features = traits.features - {Feature.KERNEL_VERSION}
    return abis.ARM_1._replace(traits=traits._replace(features=features))


def _major_version(fd: int) -> int | None:
    with contextlib.suppress(Refused):
        if (major := abis.DRIVER_VERSION_GET.send(fd, major=UNTOUCHED).major) != UNTOUCHED:
            return int(major)
    return None


def _takes_inferences_of(abi: abis.Abi, fd: int) -> bool:
    """A kernel that knows the request refuses too many buffers, before the firmware hears of it."""
    network = abi.network_create.send(fd, type=abis.FROM_INDEX).result
    if not network:
        raise DriverError("the kernel's Ethos-U driver is older than any ABI that is known")
    try:
        abi.inference_create.send(network, ifm_count=abis.MAX_FDS + 1)
    except Refused as refusal:
        return refusal.errno == errno.EFAULT
    finally:
        os.close(network)
    return False


def _find_node(root: str, abi: str | None, timeout: float) -> str:
    if abi != drm.ABI and os.path.exists(path := os.path.join(root, abis.NODE)):
        return path
    if abi in (None, drm.ABI):
        from harness.agent.kernel.drm_npu import driver_of

        for path in _entries(root, os.path.dirname(drm.NODE)):  # Other NPUs are there too.
            fd = _open(path, timeout)
            try:
                with contextlib.suppress(Refused):
                    if driver_of(fd)[0] == drm.NAME:
                        return path
            finally:
                os.close(fd)
    wanted = {None: f"{abis.NODE} or /{drm.NODE}", drm.ABI: drm.NODE}.get(abi, abis.NODE)
    raise DriverError(
        f"Failed to open device: there is no Ethos-U at /{wanted}. "
        "Is its driver loaded, and is it on in the device tree?"
    )


def _open(path: str, timeout: float) -> int:
    """NXP's kernel waits for the firmware without limit, whatever the flags."""
    results: queue.SimpleQueue[int | OSError] = queue.SimpleQueue()

    def attempt() -> None:
        try:
            results.put(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        except OSError as error:
            results.put(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        result = results.get(timeout=timeout)
    except queue.Empty:
        raise Hang(f"{path} didn't open in {timeout:g} s: its firmware didn't start") from None
    if isinstance(result, OSError):
        failure = f"Failed to open device: {path}: {result.strerror}"
        if isinstance(result, PermissionError):
            raise AccessError(f"{failure}. Log in as root, or add a udev rule for the node.")
        raise DriverError(failure)
    return result


def _check_processor(root: str, booted: bool) -> None:
    """NXP's node opens even if its Cortex-M33 isn't ours, and the next request then crashes."""
    if abis.NXP_SOC not in text_of(root, abis.DEVICE_TREE):
        return
    for folder in _entries(root, abis.REMOTE_PROCESSORS):
        if text_of(folder, "name") != abis.NXP_PROCESSOR:
            continue
        state, firmware = text_of(folder, "state"), text_of(folder, "firmware")
        if state != "offline" and "ethosu" not in firmware:
            raise DriverError(f"the NPU needs the Cortex-M33, which is {state} with {firmware}")
        if booted and state != "running":
            raise DriverError(f"the Cortex-M33 is {state}: {abis.NXP_FIRMWARE} didn't boot")


def _import_binding() -> object:
    try:
        return importlib.import_module(binding.MODULE)
    except Exception as error:  # A broken build must not pass by another route.
        raise DriverError(f"{binding.MODULE} can't be imported: {error}") from None


def _entries(root: str, folder: str) -> list[str]:
    try:
        return sorted(entry.path for entry in os.scandir(os.path.join(root, folder)))
    except OSError:
        return []
