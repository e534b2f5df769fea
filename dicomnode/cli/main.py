"""The entry point. Exit status: 0 done, 2 refused with one message, 1 for a fault of ours."""

import signal
import sys

from dicomnode.errors import Refusal
from dicomnode.pipelines.process import leave_the_cores_to_torch


def main() -> None:
    leave_the_cores_to_torch()
    from dicomnode.cli.app import app
    from dicomnode.cli.terminal import printable
    from dicomnode.dicom.header import silence_pydicom

    silence_pydicom()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial folders are removed
    try:
        app(prog_name="dicomnode")
    except Refusal as refusal:
        print(f"dicomnode: {printable(str(refusal))}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        from sqlalchemy.exc import DatabaseError, OperationalError

        if not isinstance(error, DatabaseError) or type(error) not in (DatabaseError, OperationalError):
            raise
        cause = printable(str(error.orig).partition("\n")[0].rstrip("."))
        print(f"dicomnode: The catalog or the job queue cannot be used: {cause}. Check its disk.", file=sys.stderr)
        sys.exit(2)
