"""The instruction set that this process compiles for. The build starts a process for each."""

import json
import os

from qwen3cli.backends.cpu.isa import InstructionSet

ISA = InstructionSet(**json.loads(os.environ["QWEN3_BUILD_TARGET"]))
