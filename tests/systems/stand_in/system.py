"""Makes Linux behave like the system that $STAND_IN names: `macos` or `windows`.

Only Weightsmith's modules are told the system's name and miss its missing functions, because the libraries
are built for Linux. The rules for files hold for all code. The system's own calls are noted in $STAND_IN_LOG.
"""

import builtins
import contextlib
import ctypes
import errno
import fcntl
import io
import multiprocessing
import os
import resource
import signal
import stat
import subprocess
import sys
import traceback
import types

MISSING = object()
ONLY_LINUX = ("sched_getaffinity", "sched_setaffinity", "copy_file_range", "posix_fadvise", "posix_fallocate")
ONLY_LINUX += ("fdatasync", "memfd_create", "pipe2", "O_TMPFILE", "O_DIRECT", "O_NOATIME", "O_PATH")
ONLY_POSIX = ("fork", "register_at_fork", "killpg", "getpgid", "setsid", "getuid", "geteuid", "uname", "sync")
ONLY_POSIX += ("pread", "preadv", "pwrite", "statvfs", "sysconf", "O_DIRECTORY", "O_NOFOLLOW", "O_CLOEXEC")
# The functions as Linux has them.
linux = types.SimpleNamespace(**vars(os), file=io.open, fcntl=fcntl.fcntl, libc=ctypes.CDLL(None))


def note(call):
    with linux.file(os.environ["STAND_IN_LOG"], "a", encoding="utf-8") as log:
        log.write(f"{call}\n")


def is_ours(frame):
    return (frame.f_globals.get("__package__") or "").startswith(("weightsmith", "_weightsmith_hooks"))


def show_us(module, **values):
    """Give a module other attributes where Weightsmith asks for them."""

    def attribute(name, value):
        def get(_):
            found = value if is_ours(sys._getframe(1)) else vars(module).get(name, MISSING)
            if found is MISSING:
                raise AttributeError(name)
            return found

        return property(get, lambda _, new: vars(module).update({name: new}))

    attributes = {name: attribute(name, value) for name, value in values.items()}
    module.__class__ = type("module", (type(module),), attributes)


def hide(module, names):
    show_us(module, **dict.fromkeys(names, MISSING))


def wrap(owner, name):
    """Replace a function by the decorated one, which gets the original first."""

    def install(wrapper):
        original = getattr(owner, name)

        def call(*arguments, **options):
            return wrapper(original, *arguments, **options)

        setattr(owner, name, call)
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supporting:
                supporting.add(call)
        return wrapper

    return install


def as_stored(path):
    """Below artifacts/, a file's name in another case is the same file."""
    if not isinstance(path, str | os.PathLike) or "/artifacts/" not in str(path) or linux.access(path, 0):
        return path
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        for stored in linux.listdir(folder):
            if stored.casefold() == name.casefold():
                return os.path.join(folder, stored)
    return path


def ignore_case():
    for owner, name in ((os, "stat"), (os, "lstat"), (os, "unlink"), (io, "open")):
        wrap(owner, name)(lambda call, path, *rest, **options: call(as_stored(path), *rest, **options))
    wrap(os, "replace")(lambda call, old, new: call(as_stored(old), as_stored(new)))


def be_macos():
    # int renamex_np(const char *, const char *, unsigned int), and RENAME_SWAP, in sys/stdio.h.
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint)
    def renamex_np(first, second, flags):
        if flags != 0x2:
            return -1
        note("renamex_np")
        return linux.libc.renameat2(-100, first, -100, second, 2)

    def full_fsync(descriptor, command):
        assert command == 51
        note("F_FULLFSYNC")
        os.fsync(descriptor)

    show_us(sys, platform="darwin")
    show_us(ctypes, CDLL=lambda name: types.SimpleNamespace(renamex_np=renamex_np))
    show_us(fcntl, F_FULLFSYNC=51, fcntl=full_fsync, ioctl=MISSING)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def files_in_use():
    """The files that this process has open or mapped."""
    with linux.file("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        files = [line.rstrip("\n").split(maxsplit=5)[-1] for line in maps]
    for descriptor in linux.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(linux.fstat(int(descriptor)).st_mode):
                files.append(linux.readlink(f"/proc/self/fd/{descriptor}"))
    return files


def refuse_if_held(path, dir_fd=None, read_only_too=True):
    if dir_fd is not None:
        path = os.path.join(linux.readlink(f"/proc/self/fd/{dir_fd}"), path)
    try:
        mode = linux.lstat(path).st_mode
    except OSError:
        return
    real = os.path.realpath(path)
    is_in_use = any(f"{file}/".startswith(f"{real}/") for file in files_in_use())
    if is_in_use or (read_only_too and not mode & stat.S_IWRITE):
        raise PermissionError(errno.EACCES, "Access is denied", os.fspath(path))


def follow_windows_rules_for_files():
    @wrap(os, "unlink")
    def unlink(call, path, *, dir_fd=None):
        # tempfile's own way on Linux is to unlink what it has open.
        if not any(frame.f_globals.get("__name__") == "tempfile" for frame, _ in traceback.walk_stack(None)):
            refuse_if_held(path, dir_fd)
        call(path, dir_fd=dir_fd)

    @wrap(os, "replace")
    def replace(call, old, new):
        refuse_if_held(old, read_only_too=False)
        refuse_if_held(new)
        if os.path.isdir(new):
            raise PermissionError(errno.EACCES, "Access is denied", os.fspath(new))
        call(old, new)

    @wrap(os, "symlink")
    def symlink(*_, **__):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    @wrap(os, "fsync")
    def fsync(call, descriptor):
        if linux.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        call(descriptor)

    @wrap(io, "open")
    def open_file(
        call, file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **more
    ):
        writes = not set(mode).isdisjoint("wa+")
        if not isinstance(file, int) and "opener" not in more and linux.access(file, 0):
            found = linux.stat(file).st_mode
            if stat.S_ISDIR(found) or (writes and not found & stat.S_IWRITE):
                raise PermissionError(errno.EACCES, "Permission denied", os.fspath(file))
        if "b" not in mode and encoding in (None, "locale"):
            encoding = "cp1252"
        if "b" not in mode and writes and newline is None:
            newline = "\r\n"
        return call(file, mode, buffering, encoding, errors, newline, *rest, **more)


def locking(descriptor, mode, size):
    """msvcrt.locking with LK_NBLCK, which locks from the file's position on."""
    assert mode == 2
    note("locking")
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, size, 0, os.SEEK_CUR)
    except BlockingIOError:
        raise PermissionError(errno.EACCES, "Permission denied") from None


def kernel32(name, use_last_error):
    """One job object, as a process group. Unlike the real one, it is not closed when its owner is killed."""
    job = types.SimpleNamespace(handle=1 << 40, kills=False, members=[])

    def set_information(handle, kind, limits, size):
        # JobObjectExtendedLimitInformation, and JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, in winnt.h.
        job.kills = bytes(limits)[16:20] == (0x2000).to_bytes(4, "little")
        return (handle.value, kind, size) == (job.handle, 9, 144)

    def close(handle):
        if handle.value == job.handle and job.kills:
            note("job closed")
            for pid in job.members:
                with contextlib.suppress(ProcessLookupError):
                    linux.killpg(pid, signal.SIGKILL)
        return True

    return types.SimpleNamespace(
        CreateJobObjectW=lambda attributes, name: job.handle,
        SetInformationJobObject=set_information,
        OpenProcess=lambda access, inherit, pid: pid,
        AssignProcessToJobObject=lambda handle, process: job.members.append(process.value) or True,
        CloseHandle=close,
    )


def be_windows():
    show_us(sys, platform="win32")
    show_us(os, name="nt")
    hide(os, ONLY_POSIX)
    hide(signal, ("SIGKILL", "SIGHUP", "SIGBUS", "SIGPIPE", "SIGALRM", "SIGCHLD", "SIGQUIT", "SIGUSR1"))
    for module in (fcntl, resource):
        hide(module, [name for name in vars(module) if not name.startswith("_")])
    show_us(ctypes, WinDLL=kernel32, CDLL=MISSING)
    sys.modules["msvcrt"] = types.ModuleType("msvcrt")
    show_us(sys.modules["msvcrt"], locking=locking, LK_NBLCK=2)
    follow_windows_rules_for_files()

    @wrap(subprocess.Popen, "__init__")
    def start(call, process, *arguments, creationflags=0, **options):
        assert options.keys().isdisjoint({"preexec_fn", "pass_fds", "start_new_session"})
        call(process, *arguments, start_new_session=bool(creationflags & 0x200), **options)
        if creationflags & 0x4:
            os.kill(process.pid, signal.SIGSTOP)

    @wrap(sys, "audit")
    def audit(call, event, *arguments):
        if event == "subprocess.Popen":
            arguments = (None, subprocess.list2cmdline(arguments[1]), *arguments[2:])
        call(event, *arguments)


hide(os, ONLY_LINUX)
multiprocessing.set_start_method("spawn")
{"macos": be_macos, "windows": be_windows}[os.environ["STAND_IN"]]()
ignore_case()
builtins.open = io.open
