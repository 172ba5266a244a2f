"""A board's system call filter, followed step by step, since a real try would aim at the host."""

import platform
import struct

import pytest

from harness.virtual import seccomp
from harness.virtual.seccomp import ALLOW, DENY, NOTIFY
from harness.virtual.supervisor import BOARD_RULES


def verdict(name, *arguments):
    head = seccomp.NUMBERS[name], seccomp.ARCHITECTURES[platform.machine()], 0
    call = struct.pack(f"<IIQ{len(arguments)}q", *head, *arguments)
    program, at, value = seccomp.assemble(BOARD_RULES), 0, 0
    while True:
        code, if_true, if_false, constant = program[at]
        at += 1
        match code:
            case seccomp.LOAD:
                [value] = struct.unpack_from("<I", call, constant)
            case seccomp.AND:
                value &= constant
            case seccomp.IF_EQUAL:
                at += if_true if value == constant else if_false
            case seccomp.IF_ANY_BIT:
                at += if_true if value & constant else if_false
            case seccomp.RETURN:
                return constant


@pytest.mark.parametrize("name", ["reboot", "init_module", "finit_module", "delete_module"])
def test_the_hosts_kernel_is_left_alone(name):
    assert verdict(name) == DENY


def test_only_init_and_everyone_cannot_be_signalled():
    assert [verdict("kill", pid, 9) for pid in (1, -1, 2, -2)] == [DENY, DENY, ALLOW, ALLOW]


def test_only_what_may_be_for_the_npu_is_held_up():
    assert [verdict("openat", -100, 0, flags) for flags in (0, 2)] == [ALLOW, NOTIFY]
    assert [verdict("ioctl", 3, number) for number in (0x5401, 0x100)] == [ALLOW, NOTIFY]
