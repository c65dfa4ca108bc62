import pytest

from gpu_spawner.demo.deployment import Connection, Workspace
from gpu_spawner.demo.errors import BadInputError


def test_a_second_run_clears_the_first_ones_state_and_keeps_everything_else(tmp_path):
    first = Workspace(tmp_path)
    with first.lock(), first.announce(Connection("url", "token", "kubeconfig", "default")):
        (first.state / "database").touch()
        announcement = (tmp_path / "demo.json").read_text()
    # As if the first run had been killed.
    (tmp_path / "demo.json").write_text(announcement)
    first.homes.mkdir()
    kept = [tmp_path / "thesis.tex", first.homes / "work.ipynb"]
    for path in kept:
        path.touch()

    with Workspace(tmp_path).lock():
        assert not (first.state / "database").exists()
        assert not (tmp_path / "demo.json").exists()
        assert all(path.exists() for path in kept)


@pytest.mark.parametrize("name", ["demo.json", "demo-state/notes.txt"])
def test_a_users_file_under_one_of_our_names_is_refused_and_kept(tmp_path, name):
    theirs = tmp_path / name
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text('{"mine": true}')

    with pytest.raises(BadInputError, match="of its own"), Workspace(tmp_path).lock():
        pass

    assert theirs.read_text() == '{"mine": true}'


def test_two_demos_cannot_share_a_directory(tmp_path):
    with (
        Workspace(tmp_path).lock(),
        pytest.raises(BadInputError, match="another demo is running"),
        Workspace(tmp_path).lock(),
    ):
        pass
