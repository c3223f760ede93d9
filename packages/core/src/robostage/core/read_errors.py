"""Telling a file that is missing or damaged from a machine that is short of memory or of file handles."""

import errno
import os
import re
from pathlib import Path

from robostage.core.errors import DatasetError
from robostage.core.files import refuse_lfs_pointer

# HDF5 and the codecs report a failed allocation in words alone.
_NO_MEMORY = re.compile(r"memory allocation|(can't|cannot|unable to|failed to) allocate|out of memory", re.IGNORECASE)


def read_error(path: str | Path, error: BaseException, kind: str = "") -> DatasetError:
    """What to raise when a library fails to read `path`. `kind` introduces the file, as in "The video "."""
    name, number = f"{kind}{path}", getattr(error, "errno", None)
    if isinstance(error, MemoryError) or number == errno.ENOMEM or _NO_MEMORY.search(str(error)):
        return DatasetError(
            f"Memory ran out while reading {path}. The file may well be sound.",
            "Give the job more memory, or fewer workers.",
        )
    if number in (errno.EMFILE, errno.ENFILE):
        return DatasetError(f"{name} cannot be opened, since too many files are open.", "Raise `ulimit -n`.")
    if os.path.islink(path) and not os.path.exists(path):
        return DatasetError(
            f"{name} is a link to {os.readlink(path)}, which is missing.", "Restore that file, or remove the link."
        )
    try:
        refuse_lfs_pointer(Path(path))
    except DatasetError as pointer:
        return pointer
    except (FileNotFoundError, NotADirectoryError):
        return DatasetError(f"{name} is missing.", "Finish the download, put it back, or leave its episodes out.")
    except OSError as unreadable:
        return DatasetError(f"{name} cannot be read: {unreadable.strerror}.", "Check its permissions and its disk.")
    cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
    return DatasetError(f"{name} is truncated or damaged: {cause}.", "Download or export it again.")
