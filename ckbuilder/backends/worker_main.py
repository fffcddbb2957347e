"""The program of a `processes.Worker`. It is run by path and imports nothing of ckbuilder, so it starts quickly.

Its arguments are a Python file, the descriptor of a connection, and the seconds after which it ends if idle. It answers
each (function of that file, arguments) with the function's result.
"""

import gc
import os
import runpy
import sys
from multiprocessing.connection import Connection

_NICENESS = 5
"""Workers may fill every core, and the program that they compile for is to go on meanwhile."""


def _serve(module: str, connection: Connection, idle_seconds: float) -> None:
    gc.disable()  # Imports make many objects and no garbage, and no kernel compiles until a planner has started.
    functions = runpy.run_path(module)
    gc.freeze()
    gc.enable()
    try:
        while connection.poll(idle_seconds):
            name, arguments = connection.recv()
            connection.send(functions[name](*arguments))
    except (EOFError, ConnectionError):
        pass  # The parent has gone.


if __name__ == "__main__":
    os.nice(_NICENESS)
    _serve(sys.argv[1], Connection(int(sys.argv[2])), float(sys.argv[3]))
