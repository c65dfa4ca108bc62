import pytest

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Queueing, Submitter, Workload
from gpu_spawner.core.quota.deleted_users import DeletedUsers, Deletion, digest_of
from gpu_spawner.core.quota.owner import HUB_LABEL, OwnerKey, RecentUse, Use

DELETED = DeletedUsers({digest_of("ada"): Deletion(at=100, namespaces="hub-*")})
SETTINGS = Settings(trusted_user_namespaces=("checked",))


@pytest.mark.parametrize(
    ("user", "namespace", "created", "is_a_model", "ends"),
    [
        ("ada", "hub-ada", 99, False, True),
        ("ada", "checked", 99, False, True),
        pytest.param("ada", "batch", 99, False, False, id="perhaps another ada"),
        pytest.param("ada", "hub-ada", 101, False, False, id="a new user of that name"),
        ("ada", "hub-ada", 99, True, False),
        ("bo", "hub-bo", 99, False, False),
        ("", "hub-bo", 99, False, False),
    ],
)
def test_only_the_deleted_users_own_work_ends(user, namespace, created, is_a_model, ends):
    work = Workload(
        namespace, "w", submitter=Submitter(user), queueing=Queueing(created), exists=is_a_model
    )
    assert DELETED.submitted(work, SETTINGS) is ends


def test_fair_share_forgets_the_name_once_nothing_runs_and_the_team_keeps_its_total():
    def owner(user, team="vision"):
        return OwnerKey(team, "hub-a", user)

    kept = {owner("bo"): Use(5), owner("ada", "speech"): Use(1, gpus=1)}
    use = RecentUse(by_owner=kept | {owner("ada"): Use(30), owner("hub-a/ada"): Use(4)})
    after = DELETED.taken_out_of(use, SETTINGS)
    assert after.by_owner == kept | {owner(""): Use(34)}
    assert DELETED.taken_out_of(after, SETTINGS) is after


def test_another_hubs_user_of_the_same_name_is_left_alone():
    settings = Settings(trusted_user_namespaces=("*",), hub_namespaces=("hub-*", "other"))
    server = Workload("hub-ada", "w", submitter=Submitter("ada", {HUB_LABEL: "other"}))
    assert not DELETED.submitted(server, settings)
    assert not DELETED.owns(OwnerKey("vision", "other", "ada"), settings)
    assert DELETED.owns(OwnerKey("vision", "batch", "ada"), settings)
