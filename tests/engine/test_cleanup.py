from weightsmith.engine import cleanup
from weightsmith.engine.project.project import Project
from weightsmith.formats.command.files import command_files


def test_after_a_kill_only_the_folders_of_commands_are_removed(project):
    with command_files(project.root, "net", "tool"):
        pass
    debris = project.write(".weightsmith/staging/net/tool/out.bin", "left by the killed command")
    theirs = project.write(".weightsmith/staging/net/notes/mine.json", "the user's")
    opened = Project(project.root)
    cleanup.note_unfinished(opened)
    cleanup.recover(opened)
    assert not debris.parent.exists() and theirs.read_text() == "the user's"
