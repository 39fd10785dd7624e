"""Serves requests until the command closes the connection."""

import errno
import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from opdrift.errors import BadInput, one_line
from opdrift.worker.isolation import die_with_parent
from opdrift.worker.messages import Request, Result, Step
from opdrift.worker.startup import import_executorch

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def serve(connection: Connection) -> None:
    die_with_parent()
    # Importing and tracing make millions of long-lived objects, which the collector would walk again and again.
    gc.set_threshold(100_000, 50, 100)
    faulthandler.enable()
    # The command asks for the stack of a worker that it is about to kill.
    faulthandler.register(signal.SIGUSR1)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        connection.send(_answer(request, connection))


def _answer(request: Request, connection: Connection) -> Result:
    try:
        os.chdir(request.directory)
        for name, value in request.variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        with request.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        import_executorch()
        function = pkgutil.resolve_name(request.function)
        return Result(function(request.job, lambda stage, doing: connection.send(Step(stage, doing))))
    except BadInput as error:
        return Result(error=error)
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return Result(error=OSError(error.errno, error.strerror))
        traceback.print_exc()
        return Result(failure=one_line(error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
    os._exit(0)  # unloading torch takes a second, and vendor libraries crash in it
