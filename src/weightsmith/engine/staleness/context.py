"""What all the jobs of one command share, and opening each job's inputs from there."""

from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.engine.cache import Cache
from weightsmith.engine.inputs import JobInputs, NeededArtifacts, ProjectFolders
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.publish.folder import ArtifactsFolder
from weightsmith.engine.records import Record, Records
from weightsmith.engine.sources.downloads import Downloads, Network
from weightsmith.engine.sources.opening import Sources
from weightsmith.errors import WeightsmithError
from weightsmith.findings import accepted_failures_in, warnings_in
from weightsmith.formats.materials import Member, Parent
from weightsmith.schema.job import Job
from weightsmith.storage.paths import portable_path
from weightsmith.storage.stamps import Stamp


class BuildContext:
    """A project's records, artifacts folder, cache and open sources, for the length of one command."""

    def __init__(
        self, project: Project, threads: int, afresh: bool = False, network: Network = "download"
    ) -> None:
        """With `afresh`, records and caches are ignored, and sources are downloaded again."""
        self.project = project
        self.afresh = afresh
        self.records = Records(project)
        self.folder = ArtifactsFolder(project.artifacts_dir)
        self.cache = Cache(project, overwrite=afresh)
        if afresh:
            network = "refresh"
        self._sources = Sources(project.root, Downloads(project.root, network), project.outputs)
        self._folders = ProjectFolders(project.root, project.outputs, project.settings.project.code)
        self._threads = threads

    def inputs_of(self, plan: Plan, activity: Activity) -> JobInputs:
        """A job's inputs. Raises if an artifact that it is made from is missing or has been changed."""
        needed = self._needed_artifacts(plan.job)
        device = self.project.settings.project.device
        return JobInputs(plan, self._folders, self._sources, needed, self._threads, activity, device)

    def recipe_folder(self, job: Job) -> Path:
        """The folder that the job's files are published in."""
        return self.project.artifacts_dir / job.recipe

    def _needed_artifacts(self, job: Job) -> NeededArtifacts:
        folder = self.recipe_folder(job)
        records = {other.name: self._record_of(other) for other in job.needs}
        stamps: dict[str, Stamp] = {}
        for other in job.needs:
            stamps |= self._verified_stamps(other, records[other.name])

        members = {}
        for member in job.members:
            entry = records[member.name].entry
            files = {folder / file.path: file.blake3 for file in entry.files}
            members[member.name] = Member(
                folder / member.file, files, warnings_in(entry.checks), accepted_failures_in(entry.checks)
            )
        if job.parent is None:
            return NeededArtifacts(members=members, stamps=stamps)
        record = records[job.parent.name]
        entry = record.entry
        parent = Parent(
            folder / job.parent.file,
            entry.details,
            warnings_in(entry.checks),
            accepted_failures_in(entry.checks),
        )
        return NeededArtifacts(parent, record, members, stamps)

    def _record_of(self, needed: Job) -> Record:
        record = self.records.load(needed.recipe, needed.name)
        if record is None:
            raise WeightsmithError(f"it is made from {needed.task}, which has not been built")
        return record

    def _verified_stamps(self, needed: Job, record: Record) -> dict[str, Stamp]:
        """Stamp a needed artifact's files, and then make sure that they are the recorded ones."""
        files = record.entry.files
        stamps = self.folder.stamps(needed, files)
        if damage := self.folder.damage(needed, files, self.records.trusted_stamps(needed)):
            raise WeightsmithError(f"it is made from {needed.task}, whose {next(iter(damage))} has changed")
        return {portable_path(path, self.project.root): stamp for path, stamp in stamps.items()}
