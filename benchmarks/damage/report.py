"""The table of all trials, and the list of those that went wrong."""

from textwrap import indent

from benchmarks.damage import harm
from benchmarks.damage.setups import ARTIFACTS, UNDAMAGED


def describe(trial):
    """What was done in a trial, what the judge measured, and what the checks said."""
    measured = "no file to judge"
    if trial.measured:
        measured = f"{trial.measured.changed:.1%} of the answers changed, error {trial.measured.error:.3g}"
    heading = f"--trial {trial.name}: {trial.artifact}, damage: {trial.damage} {trial.where}".rstrip()
    return f"{heading}\n" + indent(f"{measured}, gate {trial.gate}\n{trial.verdict}: {trial.said}", "    ")


def _print_row(title, trials, field="verdict"):
    if not trials:
        return
    harmful = [trial for trial in trials if trial.is_harmful]
    refused = [trial for trial in harmful if getattr(trial, field) == "refused"]
    published = [trial for trial in harmful if getattr(trial, field) == "published"]
    beyond = [trial for trial in published if trial.measured.is_beyond(trial.gate)]
    counts = [str(len(group)) for group in (trials, harmful, refused, published, beyond)]
    print(f"| {title} | {' | '.join(counts)} |")


def _print_table(trials):
    print(
        "| Damage | Trials | Harmful | Harmful, refused | Harmful, published | Of those, beyond their gate |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    injured = [trial for trial in trials if trial.is_injured]
    for artifact in ARTIFACTS:
        _print_row(f"injured {artifact}", [trial for trial in injured if trial.artifact == artifact])
    as_written = [trial for trial in trials if not trial.is_injured]
    for damage in sorted({trial.damage for trial in as_written} - {UNDAMAGED}):
        _print_row(damage, [trial for trial in as_written if trial.damage == damage])
    _print_row("undamaged", [trial for trial in trials if trial.damage == UNDAMAGED])
    _print_row("all", trials)
    _print_row("injured weights, without the read-back", [t for t in trials if t.by_outputs], "by_outputs")


def print_report(trials):
    """Prints the table and each fault. Gives the number of faults."""
    _print_table(trials)
    verdicts = [trial.verdict for trial in trials]
    unwritten = sum(trial.measured is None for trial in trials)
    undamaged = sum(trial.damage == UNDAMAGED for trial in trials)
    print(f"\nOf {len(trials)} trials, {verdicts.count('published')} were published", end=" ")
    print(f"and {verdicts.count('refused')} refused. {unwritten} left no file to judge.")
    print(f"A trial is harmful if over {harm.LIMIT:.0%} of its answers changed.")
    faults = {
        "Harmful, and published beyond their gate": [trial for trial in trials if trial.is_missed],
        f"Refused, of {undamaged} undamaged": [trial for trial in trials if trial.is_false_alarm],
        "Crashed": [trial for trial in trials if trial.verdict == "crashed"],
    }
    for title, group in faults.items():
        print(f"\n{title}: {len(group)}")
        for trial in group:
            print(describe(trial))
    return sum(map(len, faults.values()))
