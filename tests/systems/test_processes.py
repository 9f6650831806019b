"""Processes on other systems: how they end, and how what they read is seen."""

import itertools
import subprocess
from unittest import mock

import pytest

from weightsmith.engine.run.crashes import describe_crash
from weightsmith.processes import GuardedProcess, describe_exit
from weightsmith.tracking.hooks.commands import is_python, script_among, split_command_line

# CHILD starts a process that sleeps, which keeps their output open.
FAMILY = """
    import os, subprocess, sys, time
    from weightsmith.processes import GuardedProcess
    CHILD = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', sys.argv[1]], stdout=1)"
    SLEEP = "import time; time.sleep(100)"
"""


def test_what_a_child_leaves_running_is_ended(system):
    script = """
    child = GuardedProcess([sys.executable, "-c", CHILD, SLEEP], stdout=subprocess.PIPE)
    assert child.wait() == 0
    # The pipe ends only when nobody has it.
    before = time.monotonic()
    child.process.stdout.read()
    assert time.monotonic() - before < 90
    child.kill()
    """
    system.python(FAMILY + script)


def test_children_end_when_we_are_killed(system):
    if system.system == "windows":
        pytest.skip("the system closes the job object, which only Wine shows")
    script = """
    if len(sys.argv) > 1:
        child = GuardedProcess([sys.executable, "-c", SLEEP], stdout=sys.stdout)
        os._exit(0)
    before = time.monotonic()
    subprocess.run([sys.executable, __file__, "parent"], stdout=subprocess.PIPE, check=True)
    assert time.monotonic() - before < 90
    """
    system.python(FAMILY + script)


def test_a_signal_unwinds_and_a_closed_pipe_is_ignored(system):
    output = system.python("""
        import errno, io, os, signal, sys
        from weightsmith import signals
        try:
            with signals.raise_on_signals():
                signal.raise_signal(signal.SIGTERM)
        except signals.Terminated as ending:
            print(ending.status, flush=True)

        class Pipe(io.FileIO):
            def write(self, data):
                try:
                    return super().write(data)
                except BrokenPipeError:
                    if os.environ.get("STAND_IN") == "windows":
                        raise OSError(errno.EINVAL, "Invalid argument") from None
                    raise

        reader, writer = os.pipe()
        os.close(reader)
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(Pipe(writer, "w")))
        signals.ignore_broken_pipes()
        print("to nobody", flush=True)
    """)
    assert output.split() == ["143"]


@pytest.mark.parametrize("fault", ["faulthandler._read_null()", "os.abort()"])
def test_a_crash_of_a_worker_is_reported_with_its_place(system, fault):
    system.write(
        "crash.py", f"import faulthandler, os\nfaulthandler.enable()\ndef forward():\n  {fault}\nforward()"
    )
    output = system.python("""
        import os
        from weightsmith.engine.run.process import WorkerProcess
        from weightsmith.processes import ProcessError
        path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
        worker = WorkerProcess("crash", {**os.environ, "PYTHONPATH": path}, "log", None)
        try:
            list(worker.ask(1, int, print))
        except ProcessError as error:
            print(error)
        worker.close()
    """)
    assert "under forward" in output and fault in output


def test_a_crash_as_windows_reports_it(tmp_path):
    child = GuardedProcess(["true"])
    child.wait()
    child.process = mock.Mock(**{"wait.return_value": 0xC0000005})
    assert describe_exit(child.wait()) == "was killed by SIGSEGV"

    (tmp_path / "net.py").write_text("def forward():\n    native()\n")
    report = "Windows fatal exception: access violation\n\n"
    for thread, frame in (("Thread", "line 9 in listen"), ("Current thread", "line 2 in forward")):
        report += f'{thread} 0x00000124 (most recent call first):\n  File "{tmp_path}/net.py", {frame}\n\n'
    (tmp_path / "log").write_text(report, newline="\r\n")
    assert describe_crash(tmp_path / "log", "").startswith(", under forward.")


def test_a_command_line_of_windows_is_split_as_it_was_joined():
    words = ["".join(word) for size in range(5) for word in itertools.product('a "\\', repeat=size)]
    for word in words:
        arguments = [r"C:\Program Files\tool.exe", word, "last"]
        assert split_command_line(subprocess.list2cmdline(arguments)) == arguments


def test_programs_are_known_in_the_case_that_the_system_gives_them(tmp_path):
    assert is_python("python.EXE") and is_python("Python.app/Contents/MacOS/Python")
    assert script_among(["cmd.EXE"]) == "cmd.EXE"
    (tmp_path / "pack.BAT").touch()
    assert script_among([str(tmp_path / "pack.BAT")]) == "pack.BAT"


def test_what_a_job_tests_for_and_hands_to_a_program_is_seen(system):
    output = system.python("""
        import os, subprocess, sys
        from weightsmith.tracking.hooks.files import FileHooks
        open("my labels.txt", "wb").close()
        FileHooks(lambda kind, path, *_: print(kind, ascii(os.path.basename(path)))).install()
        os.path.isfile("a"), os.path.lexists("b"), open(os.devnull).close()
        subprocess.run([sys.executable, "-Sc", "", "my labels.txt"], check=True)
    """)
    assert {line for line in output.splitlines() if line.endswith(("'a'", "'b'"))} == {
        "probe 'a'",
        "probe 'b'",
    }
    assert "either 'my labels.txt'" in output and "'nul" not in output


def test_children_that_report_at_once_lose_no_event(windows):
    windows.python("""
        import subprocess, sys
        from weightsmith.tracking.hooks.journal import Journal
        if len(sys.argv) > 1:
            journal = Journal("journal")
            for number in range(500):
                journal.report("read", sys.argv[1], number, None)
        else:
            open("journal", "wb").close()
            for child in [subprocess.Popen([sys.executable, __file__, name]) for name in "abc"]:
                assert child.wait() == 0
    """)
    expected = [ascii(("read", name, number)) for name in "abc" for number in range(500)]
    assert sorted((windows / "journal").read_text().splitlines()) == sorted(expected)
