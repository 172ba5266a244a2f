"""Every command and every fixture, each with what its job grows with."""

from typing import NamedTuple

USUAL = {"models": 10, "MB": 5, "layers": 30, "inputs": 200, "checks": 500, "boards": 6, "runs": 30}
LARGE = {name: 10 * amount for name, amount in USUAL.items()} | {"boards": 64}


class Case(NamedTuple):
    name: str
    grows_with: str
    command: str
    """The arguments of `harness`. `{n}` is the amount, and `{farm}` names the running boards."""
    check: str = ""
    """What test_case.py holds."""
    before: str = ""
    """A command that isn't timed, and comes before each round."""
    once: bool = False
    """A second round would find its work done."""
    memory: bool = False
    file: str = ""
    """One that it writes, whose size matters."""


def repeated(fixtures: str, body: str) -> str:
    return f"@pytest.mark.parametrize('i', range({{n}}))\ndef test_it({fixtures}, i): {body}"


RUN = "run --no-report -n0"
DRIVER = f"{RUN} suites/driver -k npu-net"
SPEED = "suites/performance"
OWN = f"{RUN} test_case.py"
ON_BOARDS = "run --no-report test_case.py --target=board {farm}"
INFER = "infer --output=out"
RESERVE = "farm reserve --count={n} {farm}"
RELEASE = "farm release {farm}"
QUARANTINE = "farm quarantine ssh-1 {farm}"
RESTORE = "farm restore ssh-1 {farm}"
PING = "def test_it(device): device.ping()"
PINGS = repeated("device", "device.ping()")
MODEL_CHECKS = {
    "source": "def test_it(source): assert source.inputs",
    "model": "def test_it(model): assert model.accelerator",
    "vectors": "def test_it(vectors): assert vectors[0].expected",
    "network": "def test_it(network): assert network.getIfmDims()",
    "verify": "def test_it(verify, vectors): verify(vectors[0].inputs)",
}

# In order: the first cases fill the caches, and `report` is of the run before it.
CASES = [
    Case("run, cold", "models", f"{DRIVER} --model=many", once=True),
    Case("run, cold", "MB", f"{DRIVER} --model=net.tflite", once=True, memory=True),
    Case("run", "models", f"{DRIVER} --model=many", memory=True),
    Case("run", "MB", f"{DRIVER} --model=net.tflite", memory=True),
    Case("run --each-board", "boards", f"{ON_BOARDS} --each-board", PING, once=True, memory=True),
    Case("infer", "MB", f"{INFER} net.tflite --input=wide.npy", memory=True),
    Case("infer", "inputs", f"{INFER} small.tflite --input=stack.npy"),
    Case("analyze", "MB", "analyze net.tflite", memory=True),
    Case("analyze, cold", "layers", "analyze deep.tflite", once=True),
    Case("infer, not yet planned", "layers", f"{INFER} deep.tflite --input=narrow.npy", once=True),
    Case("farm status", "boards", "farm status {farm}"),
    Case("farm check", "boards", "farm check {farm}", memory=True),
    Case("farm reserve", "boards", RESERVE, before=RELEASE),
    Case("farm release", "boards", RELEASE, before=RESERVE, once=True),
    Case("farm copy", "MB", "farm copy net.tflite ssh-1:net.tflite {farm}", once=True, memory=True),
    Case("farm power", "boards", "farm power ssh-1 cycle {farm}"),
    Case("farm trust", "boards", "farm trust ssh-1 {farm}"),
    Case("farm quarantine", "boards", QUARANTINE, before=RESTORE),
    Case("farm restore", "boards", RESTORE, before=QUARANTINE),
    Case("farm log", "boards", "farm log {farm}"),
    Case("virtual", "boards", "virtual --ssh={n} true"),
    Case("emulate", "inputs", "emulate {python} {client} small.tflite {n}", memory=True),
    Case("qualify", "checks", "qualify plan.yaml", PINGS, memory=True),
    Case("baseline", "models", "baseline --yes", before=f"{RUN} {SPEED} --model=many", once=True),
    Case("report --prune", "runs", "report --prune=0 --artifacts=old", once=True),
    Case("init", "models", "init many", once=True),
    Case("target", "checks", ON_BOARDS + " --board=ssh-1", repeated("target", "pass"), memory=True),
    Case("targets", "boards", ON_BOARDS + " -n0", "@pytest.mark.boards({n})\n" + PING, memory=True),
    Case("device", "checks", OWN, PINGS, memory=True),
    Case("record", "checks", OWN, repeated("record", "record.attach('i.txt', str(i))")),
    Case("report", "checks", "report", memory=True, file="artifacts/latest/report.html"),
]
for fixture, check in MODEL_CHECKS.items():
    CASES += [
        Case(fixture, "models", f"{OWN} --model=many", check),
        Case(fixture, "MB", f"{OWN} --model=net.tflite", check, memory=True),
    ]
