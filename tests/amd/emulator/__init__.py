"""Executes an AMD code object on the CPU, instruction by instruction, with NumPy arrays as the device's memory.

| file | job |
| --- | --- |
| `device.py` | a `Device`, so that an instance launches here as it would on a GPU |
| `code_object.py` | loads the ELF, and reads the kernel descriptor |
| `dispatch.py` | starts waves, and runs them from barrier to barrier |
| `decode.py` | gives each instruction to one of the next four |
| `alu.py` | scalar and vector ALU, branches, scalar loads and scratch, all by tinygrad's emulator |
| `matrix.py`, `memory.py`, `lds.py` | MFMA and WMMA; global and buffer accesses; LDS accesses |
| `wave.py` | a wave's registers, and its accesses in flight |

The waves of a block run one after another between barriers. A load reaches its registers, or the LDS, as late as the
wait counts allow, and unwritten vector registers and LDS are NaN. Neither time nor the hazards between instructions are
modelled. An instruction that is not known raises `Unsupported`.
"""
