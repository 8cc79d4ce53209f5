"""Writes a file whole or not at all. Links and permissions hold, as if written in place."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphtap.errors import GraphtapError
from graphtap.files.scratch import Scratch, scratch_in

_FREE_SPACE = "Free some space, or save it elsewhere."
# A write fails with these, and names no file.
_WRITE_ERRORS = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "",
    errno.EIO: "",
}


def named_after(path: Path) -> Path:
    """The file beside which its companions, such as weights, lie.

    That is a link's target, unless the target is of another type.
    """
    target = _real(path)
    return target if path.is_symlink() and target.suffix == path.suffix else path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path in a scratch folder.

    If the block ends well, all in that folder moves beside `path`.
    """
    path = named_after(path)
    with ExitStack() as stack:
        scratch = stack.enter_context(_scratch_for(path))
        _refuse_unwritable(path)
        try:
            yield scratch.new / path.name
            # The file itself goes last.
            parts = sorted(scratch.new.iterdir(), key=lambda part: part.name == path.name)
            # No file is replaced until all can be.
            moves = [_prepare(part, path, scratch, stack) for part in parts]
            for move in moves:
                _replace(*move)
        except OSError as error:
            if error.errno not in _WRITE_ERRORS and str(scratch.new) not in str(error.filename):
                raise
            remedy = _WRITE_ERRORS.get(error.errno or 0) or "Save it elsewhere."
            raise GraphtapError(
                f"cannot write the file: {error.strerror}", place=path, remedy=remedy
            ) from error


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def _scratch_for(path: Path) -> Iterator[Scratch]:
    """On the file system of the real file, since a rename cannot leave one."""
    folder = _real(path).parent
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(scratch_in(folder))
        except (FileNotFoundError, NotADirectoryError):
            missing = folder if os.path.islink(path) else path.parent
            raise GraphtapError(
                f"there is no folder {missing}", place=path, remedy="Create it first."
            ) from None
        except OSError as error:
            cause = f"cannot write in the folder {folder}: {error.strerror}"
            raise GraphtapError(cause, place=path, remedy="Save it in another folder.") from error
        yield scratch


def _refuse_unwritable(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    except OSError as error:
        raise GraphtapError(
            f"cannot write the file: {error.strerror}", place=path, remedy="Choose another name."
        ) from None
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise GraphtapError(
            "this is a device, a pipe or a socket", place=path, remedy="Choose another name."
        )
    if not mode & 0o222 or not os.access(path, os.W_OK, effective_ids=True):
        raise GraphtapError(
            "the file is read-only", place=path, remedy="Make it writable, or choose another name."
        )


def _prepare(part: Path, main: Path, scratch: Scratch, stack: ExitStack) -> tuple[Path, Path, Path]:
    """The arguments with which `_replace` puts a file that has been written in its place."""
    path = main.with_name(part.name)
    _refuse_unwritable(path)
    if os.path.exists(path) and path.is_dir() != part.is_dir():
        cause = (
            "this is a folder" if path.is_dir() else "this is a file, and the package is a folder"
        )
        raise GraphtapError(cause, place=path, remedy="Choose another name.")
    if path.is_dir():
        _keep_strangers(path, part)
    if _real(path).parent != _real(main).parent:
        scratch = stack.enter_context(_scratch_for(path))
        part = Path(shutil.move(part, scratch.new))
    with suppress(PermissionError):  # some file systems have no permissions
        _give_permissions(part, [path, main], scratch)
    return part, _real(path), scratch.old


def _keep_strangers(old: Path, new: Path) -> None:
    """What the user has put in a package's folder stays there."""
    ours = set(os.listdir(new))
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, _: ours if folder == os.fspath(old) else (),
        dirs_exist_ok=True,
    )


def _give_permissions(part: Path, models: list[Path], scratch: Scratch) -> None:
    """Those of the first model that exists, so that a private graph's weights are private.

    Otherwise the umask's.
    """
    status = next((model.stat() for model in models if model.exists()), None)
    if status is None:
        part.chmod(scratch.new.stat().st_mode & (0o777 if part.is_dir() else 0o666))
        return
    part.chmod(stat.S_IMODE(status.st_mode))
    os.chown(part, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def _replace(part: Path, target: Path, spare: Path) -> None:
    if target.is_dir():  # a package, which no rename can replace
        os.replace(target, spare)
    os.replace(part, target)
