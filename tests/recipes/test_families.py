import pytest

from tests.checkpoint_files import save_checkpoint
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError

FAMILY = """
foreach:
  size: [s, 1.10]
  run: {glob: 'runs/*/best.pt'}
source: {path: '${each.run}'}
artifacts:
  half: {format: torch, dtype: float16, file: 'net-${each.size}.pt'}
"""


def jobs(project, *overrides):
    return {plan.job.recipe: plan.job for plan in Project(project.root, overrides).default_plans()}


@pytest.fixture
def family(project):
    project.recipe("net", FAMILY)
    save_checkpoint(project / "runs/a/best.pt", body=1)
    save_checkpoint(project / "runs/lr=0.1 ${x}/best.pt", body=2)
    return project


def test_members_are_named_by_their_values(family):
    found = {name: (job.spec.source.path, job.file) for name, job in jobs(family).items()}
    assert found == {
        "net-s-a": ("runs/a/best.pt", "net-s.pt"),
        "net-s-lr_0_1_x": ("runs/lr=0.1 ${x}/best.pt", "net-s.pt"),
        "net-1_10-a": ("runs/a/best.pt", "net-1.10.pt"),
        "net-1_10-lr_0_1_x": ("runs/lr=0.1 ${x}/best.pt", "net-1.10.pt"),
    }


def test_overrides_reach_the_family_or_one_member(family):
    found = jobs(family, "net.seed=1", "net-s-a.seed=2", "net.foreach.size=[s]")
    assert {name: job.spec.seed for name, job in found.items()} == {"net-s-a": 2, "net-s-lr_0_1_x": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("net-s-b.seed=1", "Did you mean 'net-s-a'"),
        ("net.foreach.size=[a.b,a_b]", "would be named"),
        ("net.foreach.size=[]", "the list is empty"),
        ("net.foreach.run.glob=none/*.pt", "matches no file"),
        ("net.foreach.run.golb=x", "Did you mean 'glob'"),
        (f"net.foreach={{a:{list(range(200))},b:{list(range(200))}}}", "the limit is 10,000"),
    ],
    ids=range(6),
)
def test_mistakes_in_a_family(family, override, message):
    with pytest.raises(WeightsmithError, match=message):
        jobs(family, override)


def test_members_are_selected_and_a_new_one_builds_alone(family):
    assert family.doit("net-s-a").outcomes == {"net-s-a:half": "built"}
    assert len(family.doit("net:half").outcomes) == 3
    save_checkpoint(family / "runs/new/best.pt", body=3)
    assert family.doit("net").outcomes == {"net-s-new:half": "built", "net-1_10-new:half": "built"}
    family.doit("clean", "net")
    assert family.artifacts() == {}


@pytest.mark.parametrize(
    ("values", "path", "names"),
    [
        (["https://me:hunter2@h/a.pt?t=hunter3"], "${each.x}", ["https_h_a_pt"]),
        (["https://h/a?t=hunter2", "https://h/a?t=hunter3"], "${each.x}", ["https_h_a_1", "https_h_a_2"]),
        (["https://h/a?id=7&raw=true"], "${each.x}", ["https_h_a_id_7_raw_true"]),
        (["hunter2", "hunter3"], "https://h/a.pt?sig=${each.x}", ["1", "2"]),
        (["resnet50"], "https://h/get?model=${each.x}", ["resnet50"]),
    ],
)
def test_no_name_holds_the_secret_of_a_url(project, values, path, names):
    artifacts = {"half": {"format": "torch"}}
    project.recipe("net", {"foreach": {"x": values}, "source": {"path": path}, "artifacts": artifacts})
    found = {name: job.spec.source.path for name, job in jobs(project).items()}
    urls = [path.replace("${each.x}", value) for value in values]
    assert found == {f"net-{name}": url for name, url in zip(names, urls, strict=True)}
